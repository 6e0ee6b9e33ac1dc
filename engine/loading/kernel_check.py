"""Lets a CPU kernel serve only once it has given torch's results on this processor."""

import logging
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from torchberry.engine.kernel import binding
from torchberry.engine.loading.plan import LoadPlan
from torchberry.engine.models import gemma2, llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.ops import Attention, Experts, Mlp, Rotary
from torchberry.engine.network.program import Program
from torchberry.engine.network.weights import Axis, Linear
from torchberry.engine.runners.cpu import CpuRunner
from torchberry.engine.runners.plain_torch import TorchRunner
from torchberry.engine.runners.trial import PAGES, difference, trial_logits
from torchberry.engine.sampling.probs import Probs

TOLERANCES = {torch.float32: 0.001, torch.float16: 0.01, torch.bfloat16: 0.05}
INT8_TOLERANCE = 0.12
"""Each is about twice what rounding gives, or more. Skipping one page gives 0.2 or more."""
ANY_ROTARY = Rotary(torch.logspace(0, -4, 32))
ANY_ATTENTION = Attention(heads=4, kv_heads=2, head_dim=64, rotary=ANY_ROTARY)
WINDOW = 50

log = logging.getLogger("torchberry")


@dataclass(frozen=True)
class RandomCheckpoint(Checkpoint):
    """Two layers of real weights would have outliers, which hide faults behind rounding."""

    dtype: torch.dtype = torch.float32

    def read(self, name: str, *shape: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values: torch.Tensor = torch.randn(shape, generator=generator) / shape[-1] ** 0.5
        return (values + ("norm" in name)).to(self.dtype)


def first_sound_kernel(plan: LoadPlan) -> tuple[str | None, list[str]]:
    """And those that failed before it."""
    program = _small_program(plan.program)
    dtype = plan.dtype if plan.program else plan.checkpoint.dtype
    checkpoint = RandomCheckpoint(Path(), None, {}, dtype)
    failed: list[str] = []
    for kernel in plan.kernels:
        fault = _fault_in_steps(kernel, program, checkpoint, plan.settings.quantize)
        if not (fault := fault or _fault_in_sampling(kernel)):
            return kernel, failed
        log.warning("The %s kernel failed its check: its %s.", kernel, fault)
        failed.append(kernel)
    return None, failed


def _small_program(real: Program | None) -> Program:
    """The real one's operations: a layer for each kind of attention, and one with a window."""
    attentions = real.attentions if real else [ANY_ATTENTION]
    kinds = {(n.heads, n.kv_heads, n.head_dim, n.rotary, not n.head_norms): n for n in attentions}
    chosen = [
        *(_for_random_weights(n, 0) for n in kinds.values()),
        _for_random_weights(attentions[0], WINDOW),
    ]
    layers = []
    for index, each in enumerate(chosen):
        sizes = 100, 200, 1100, each.heads * each.head_dim, each.kv_heads * each.head_dim
        vocabulary, hidden, intermediate, queries, keys = map(Axis.whole, sizes)
        config = ModelConfig(
            layer_count=len(chosen),
            vocabulary=vocabulary,
            hidden=hidden,
            intermediate=intermediate,
            queries=queries,
            keys=keys,
            head_dim=each.head_dim,
            norm_epsilon=1e-6,
            activation=next(filter(None, real.linears.values())) if real else "silu",
            rotary=ANY_ROTARY,
            tied_embeddings=False,
        )
        layers.append(replace(llama.layer(config, index, biased=["o_proj"]), attention=each))
    if real and real.routers:
        # Only the least of them is left out, so a near tie that rounding turns changes little.
        mlps = tuple(Mlp.of(str(n), llama.MLP, hidden, Axis.whole(100)) for n in range(8))
        experts = Experts(Linear.of("router", Axis.whole(8), hidden), mlps, chosen=7)
        layers[0] = replace(layers[0], mlp=experts)
    if real and real.has_post_norms:
        norm = replace(layers[0].mlp_norm, scale=0.5)
        normed = [
            gemma2.PostNormLayer(n.qkv, n.attention, n.out, llama.mlp(config, index), *[norm] * 4)
            for index, n in enumerate(layers)
        ]
        return Program(gemma2.PostNormNetwork(config, normed, norm, 10, softcap=5))
    return Program(llama.Llama(config, layers))


def _for_random_weights(real: Attention, window: int) -> Attention:
    """A model's own scale and offsets would leave scores too flat to tell by, or too sharp."""
    norms = real.head_norms and (
        replace(real.head_norms[0], offset=0),
        replace(real.head_norms[1], offset=0),
    )
    return replace(real, window=window, scale=None, head_norms=norms)


def _fault_in_steps(
    kernel: str, program: Program, checkpoint: Checkpoint, quantize: str | None
) -> str | None:
    fast = CpuRunner(program, checkpoint, kernel, 2, quantize)
    plain = TorchRunner(program, checkpoint, torch.device("cpu"), torch.float32)
    fast.allocate(PAGES)
    plain.allocate(PAGES)
    tolerance = INT8_TOLERANCE if quantize else TOLERANCES[checkpoint.dtype]
    return difference(trial_logits(fast), trial_logits(plain), tolerance)


def _fault_in_sampling(kernel: str) -> str | None:
    scores = np.random.default_rng(0).normal(0, 3, 700).round(1).astype(np.float32)
    found, right = (Probs(scores, scores.max(), 1.5, by) for by in (binding.Passes(kernel), None))
    for probs in (found, right):
        probs.keep_ahead(scores[300], 300)
    pairs = (found.blocks, right.blocks), (found.sums, right.sums)
    return None if all(np.allclose(a, b, 1e-3, 0) for a, b in pairs) else "sampling weights differ"
