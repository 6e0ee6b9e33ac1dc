"""The one seam between the engine and whatever computes logits."""

from dataclasses import dataclass
from typing import Protocol

import torch

from engine.scheduling.batch import Segment


@dataclass(frozen=True)
class Footprint:
    """What a model costs in memory, in bytes."""

    weights: int
    page: int


class Runner(Protocol):
    """Owns a model's weights and the tensors of its KV cache."""

    description: str
    device: torch.device
    footprint: Footprint

    def allocate(self, page_count: int) -> None:
        """Makes room for the pages that segments will name."""

    def run(self, batch: list[Segment]) -> torch.Tensor:
        """Caches the segments' tokens; returns a float32 row for each that wants logits."""
