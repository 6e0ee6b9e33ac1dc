"""Lets the Triton kernels serve only once they have given the logits of the torch forward pass."""

import logging
import random

import torch

from engine.runners.interface import AheadRunner
from engine.runners.native.forward import TorchRunner
from engine.scheduling.batch import Segment, pages_for

log = logging.getLogger("torchberry")
ENDS = ((1, 2, 3), (2, 16, 17), (33, 34, 35), (70, 149, 150))
"""How far each sequence has come after each step: prompts, both kinds of rows, single tokens."""
PAGES_EACH = pages_for(max(map(max, ENDS)))
PAGES = PAGES_EACH * len(ENDS)
TOLERANCES = {torch.float32: 0.002, torch.float16: 0.04, torch.bfloat16: 0.25}
"""Of the root mean square error of a row of logits, as a share of that row's own spread. Rounding
alone gives some 30 layers an error of up to 0.01 in float16, and 0.07 in bfloat16.
"""


def fastest(plain: TorchRunner) -> AheadRunner:
    """Under tensor parallelism every rank calls this, and all come to the same answer."""
    plain.allocate(PAGES)
    right = _logits(plain)
    try:
        # Imported only here, since a machine without a GPU need not have Triton.
        from engine.runners.cuda.runner import CudaRunner

        fast = CudaRunner(plain)
        fast.allocate(PAGES)
        # The new cache may lie where the old one did, which would hide a write that is missing.
        for keys, values in plain.layer_caches:
            _spoil(keys, values)
        reason = _difference(_logits(fast), right, TOLERANCES[plain.dtype])
    except Exception as problem:  # Triton raises many kinds, and passes on its compilers' own
        log.warning("The Triton kernels failed.", exc_info=True)
        reason = f"they fail with {type(problem).__name__}"
    objections = plain.rank.sum(torch.tensor([reason is not None], device=plain.device).float())
    if not objections.item():
        return fast
    reason = reason or "another rank cannot use them"
    log.warning("The slower torch forward pass serves, not the Triton kernels: %s.", reason)
    plain.explain(f", not the Triton kernels, as {reason}")
    return plain


@torch.inference_mode()
def _spoil(*tensors: torch.Tensor) -> None:
    for tensor in tensors:
        tensor.fill_(torch.nan)


def _logits(runner: AheadRunner) -> torch.Tensor:
    rng = random.Random(0)
    pages = rng.sample(range(PAGES), PAGES)
    texts = [rng.choices(range(runner.traits.logit_width), k=ends[-1]) for ends in ENDS]
    rows = []
    for step in range(len(ENDS[0])):
        batch = []
        for index, (text, ends) in enumerate(zip(texts, ENDS, strict=True)):
            past, end = ends[step - 1] if step else 0, ends[step]
            own = pages[index * PAGES_EACH :][: pages_for(end)]
            batch.append(Segment(text, past, end, own, True))
        rows.append(runner.run(batch).to("cpu", copy=True))
    return torch.cat(rows)


def _difference(found: torch.Tensor, right: torch.Tensor, tolerance: float) -> str | None:
    if not len(right):  # only the leader has logits
        return None
    error = float(((found - right).square().mean(1).sqrt() / right.std(1)).max())
    return None if error <= tolerance else f"their logits are off by {error:.2g} of their spread"
