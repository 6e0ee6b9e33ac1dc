"""The one seam between the engine and whatever computes logits."""

from dataclasses import dataclass
from typing import Protocol

import torch

from torchberry.engine.cache.spec import CacheSpec, Capacity
from torchberry.engine.runners.step import StepInput, StepOutput
from torchberry.engine.scheduling.budget import MAX_PREFILL_TOKENS


@dataclass(frozen=True)
class RunnerInfo:
    description: str
    """Which path computes the model, in words."""
    device: torch.device
    weight_bytes: int
    cache: CacheSpec
    embedding_width: int
    logit_width: int
    takes_positions: bool = True
    verifies_drafts: bool = False
    """It gives the logits of a segment's last few rows cheaply, and can forget those rows."""
    runs_ahead: bool = False
    """It takes `StepInput.carried`, so a step can start before the last one's tokens are known."""
    max_prefill_tokens: int = MAX_PREFILL_TOKENS
    """In one step."""
    logits: torch.Tensor | None = None
    """Where those of every step lie, if that is always the same."""


class Runner(Protocol):
    """Owns a model's weights and the tensors of its KV cache."""

    info: RunnerInfo

    def allocate(self, capacity: Capacity) -> None:
        """Makes room for the blocks that steps will name."""

    def run(self, step: StepInput) -> StepOutput:
        """Caches the step's tokens. The next step may write over this one's output."""
