"""Lets a CPU kernel serve only once it has given torch's results on this processor."""

import logging
import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from torchberry.api.errors import ModelLoadError
from torchberry.engine.kernel import binding
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.weights import WeightLoader
from torchberry.engine.runners.cpu import CpuRunner
from torchberry.engine.runners.plain_torch import TorchRunner
from torchberry.engine.runners.trial import PAGES, difference, trial_logits
from torchberry.engine.sampling.probs import Probs

NO_KERNEL = "torch"
TOLERANCES = {torch.float32: 0.001, torch.float16: 0.01, torch.bfloat16: 0.05}
INT8_TOLERANCE = 0.12
"""Each is about twice what rounding gives, or more. Skipping one page gives 0.2 or more."""
ANY_MODEL = ModelConfig(
    vocabulary=100,
    hidden=200,
    intermediate=1100,
    heads=4,
    kv_heads=2,
    head_dim=64,
    norm_epsilon=1e-6,
    windows=(0, 50),
    frequencies=torch.logspace(0, -4, 32),
    rotary_scale=1.0,
    tied_embeddings=False,
    head_norms=False,
    biased=frozenset({"o_proj"}),
)

log = logging.getLogger("torchberry")


@dataclass(frozen=True)
class _RandomCheckpoint(Checkpoint):
    """Two layers of real weights would have outliers, which hide faults behind rounding."""

    dtype: torch.dtype = torch.float32

    def read(self, name: str, *shape: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values: torch.Tensor = torch.randn(shape, generator=generator) / shape[-1] ** 0.5
        return (values + ("norm" in name)).to(self.dtype)


def candidates(asked: str | None) -> list[str]:
    """The kernels to try, in order."""
    runnable = binding.instruction_sets()
    if asked is None:
        return runnable
    spellings = {_plain(name): [name] for name in runnable}
    spellings[NO_KERNEL] = []
    if _plain(asked) not in spellings:
        names = ", ".join([*runnable, NO_KERNEL])
        raise ModelLoadError(f"--kernel {asked} is not one that this machine runs. It has: {names}")
    return spellings[_plain(asked)]


def first_sound(
    kernels: list[str], shape: ModelConfig | None, dtype: torch.dtype, quantize: str | None
) -> tuple[str | None, list[str]]:
    """And those that failed before it. The trial's model has the heads of `shape`."""
    small = ANY_MODEL
    if shape:
        sizes = ("vocabulary", "hidden", "intermediate", "windows", "tied_embeddings")
        small = replace(shape, **{name: getattr(ANY_MODEL, name) for name in sizes})
    checkpoint = _RandomCheckpoint(Path(), None, {}, dtype)
    failed: list[str] = []
    for kernel in kernels:
        fault = _fault_in_steps(kernel, checkpoint, small, quantize) or _fault_in_sampling(kernel)
        if not fault:
            return kernel, failed
        log.warning("The %s kernel failed its check: its %s.", kernel, fault)
        failed.append(kernel)
    return None, failed


def _fault_in_steps(
    kernel: str, checkpoint: Checkpoint, shape: ModelConfig, quantize: str | None
) -> str | None:
    fast = CpuRunner(WeightLoader(checkpoint, shape), kernel, 2, quantize)
    plain = TorchRunner(WeightLoader(checkpoint, shape), torch.device("cpu"), torch.float32)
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


def _plain(name: str) -> str:
    """Whatever its case and punctuation. AMX has one kernel, so its BF16 may be left out."""
    return re.sub(r"[^a-z0-9]", "", name.lower()).replace("amxbf16", "amx")
