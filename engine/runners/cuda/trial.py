"""Whether the Triton kernels may serve: they must have every operation, and give torch's logits."""

import logging

import torch

from torchberry.engine.cache.spec import Pool
from torchberry.engine.network.program import Program
from torchberry.engine.network.recording import (
    LogitsOp,
    MultiplyOp,
    NormOp,
    RecurrentOp,
    ScaleOp,
    ZerosOp,
)
from torchberry.engine.runners.interface import Runner
from torchberry.engine.runners.plain_torch import TorchRunner
from torchberry.engine.runners.trial import CAPACITY, difference, trial_logits

log = logging.getLogger("torchberry")
TOLERANCES = {torch.float32: 0.002, torch.float16: 0.04, torch.bfloat16: 0.25}
"""Rounding alone gives some 30 layers an error of up to 0.01 in float16, and 0.07 in bfloat16."""


def lacks(program: Program) -> str | None:
    layers, embed = program.attentions, program.embed
    scales = {embed.scale, embed.replaced_scale, *(each.scale for each in program.linears)}
    norms = ((each, norm) for each in layers for norm in each.head_norms or ())
    needs = {
        "experts": program.routers,
        "norms after products": program.has(NormOp),
        "recurrent layers": program.has(RecurrentOp),
        "gates and sums of their own": program.has(MultiplyOp | ScaleOp | ZerosOp),
        "attention sinks": any(each.sinks for each in layers),
        "queries that grow with their position": any(each.query_growth for each in layers),
        "normed or borrowed values": any(each.value_epsilon or each.borrows for each in layers),
        "norms over several heads": any(norm.size != each.head_dim for each, norm in norms),
        "scaled embeddings or products": scales != {1},
        "scaled or capped scores": any(each.scale or each.softcap for each in layers),
        "capped logits": any(isinstance(op, LogitsOp) and op.softcap for op in program.ops),
        "layers with different heads": len({(n.heads, n.kv_heads, n.head_dim) for n in layers}) > 1,
        "heads of an odd size": any(each.head_dim % 2 for each in layers),
    }
    lacking = (f"{name} on a GPU" for name, needed in needs.items() if needed)
    return next(lacking, None) or program.activation_outside(["silu"])


def fastest(plain: TorchRunner) -> Runner:
    """Under tensor parallelism every rank calls this, and all come to the same answer."""
    plain.allocate(CAPACITY)
    right = trial_logits(plain)
    try:
        # Imported only here, since a machine without a GPU need not have Triton.
        from torchberry.engine.runners.cuda.runner import CudaRunner

        fast = CudaRunner(plain)
        fast.allocate(CAPACITY)
        # The new cache may lie where the old one did, which would hide a write that is missing.
        _spoil(*plain.kv.tensors[Pool.PAGES])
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
