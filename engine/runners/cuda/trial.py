"""Whether the Triton kernels may serve: they must have every operation, and give torch's logits."""

import logging

import torch

from torchberry.engine.network.program import EmbedOp, Program
from torchberry.engine.runners.interface import Runner
from torchberry.engine.runners.plain_torch import TorchRunner
from torchberry.engine.runners.trial import PAGES, difference, trial_logits

log = logging.getLogger("torchberry")
TOLERANCES = {torch.float32: 0.002, torch.float16: 0.04, torch.bfloat16: 0.25}
"""Rounding alone gives some 30 layers an error of up to 0.01 in float16, and 0.07 in bfloat16."""


def lacks(program: Program) -> str | None:
    if program.routers:
        return "experts on a GPU"
    scales = [op.scale for op in program.ops if isinstance(op, EmbedOp)]
    scales += [each.scale for each in program.linears]
    if set(scales) != {1} or any(each.scale for each in program.attentions):
        return "scaled embeddings, products or scores on a GPU"
    shapes = {(each.heads, each.kv_heads, each.head_dim) for each in program.attentions}
    if len(shapes) > 1:
        return "layers with different heads"
    if any(dim % 2 for _, _, dim in shapes):
        return "heads of an odd size"
    return program.activation_outside(["silu"])


def fastest(plain: TorchRunner) -> Runner:
    """Under tensor parallelism every rank calls this, and all come to the same answer."""
    plain.allocate(PAGES)
    right = trial_logits(plain)
    try:
        # Imported only here, since a machine without a GPU need not have Triton.
        from torchberry.engine.runners.cuda.runner import CudaRunner

        fast = CudaRunner(plain)
        fast.allocate(PAGES)
        # The new cache may lie where the old one did, which would hide a write that is missing.
        _spoil(*plain.kv.blocks)
        fault = difference(trial_logits(fast), right, TOLERANCES[plain.dtype])
        reason = fault and f"their {fault}"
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
