"""The one seam between the engine and whatever computes logits."""

from dataclasses import dataclass
from typing import Protocol

import torch

from torchberry.engine.scheduling.batch import Segment

MAX_PREFILL_TOKENS = 2048
"""Tokens of prompts in one step."""
MAX_SEQUENCES = 512
"""In one step on a device. Younger ones wait."""


@dataclass(frozen=True)
class RunnerInfo:
    description: str
    """Which path computes the model, in words."""
    device: torch.device
    weight_bytes: int
    page_bytes: int
    embedding_width: int
    logit_width: int
    takes_positions: bool = True
    verifies_drafts: bool = False
    """It gives the logits of a segment's last few rows cheaply, and exactly as it would singly."""
    runs_ahead: bool = False
    """It is an `AheadRunner`."""


class Runner(Protocol):
    """Owns a model's weights and the tensors of its KV cache."""

    info: RunnerInfo

    def allocate(self, page_count: int) -> None:
        """Makes room for the pages that segments will name."""

    def copy_page(self, source: int, target: int) -> None: ...

    def run(self, batch: list[Segment]) -> torch.Tensor:
        """Caches the segments' tokens; returns the float32 rows of logits that they want."""


class AheadRunner(Runner, Protocol):
    """Can start a step before the host knows the tokens that the last one picked."""

    def run(self, batch: list[Segment], picks: torch.Tensor | None = None) -> torch.Tensor:
        """A segment's last token may be `~r`, which stands for `picks[r]`."""
