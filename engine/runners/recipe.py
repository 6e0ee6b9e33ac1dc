"""Makes a native runner that computes in torch or in Triton, for a whole model or for one rank."""

from dataclasses import dataclass
from pathlib import Path

import torch

from torchberry.engine.devices.graphs import graph_recorder
from torchberry.engine.devices.rank import ALONE, Rank
from torchberry.engine.models import program_of
from torchberry.engine.network.adapters import loras_of
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.runners.interface import Runner
from torchberry.engine.runners.plain_torch import TorchRunner


@dataclass(frozen=True)
class Recipe:
    checkpoint: Checkpoint
    dtype: torch.dtype
    in_triton: bool
    in_fp8: bool
    has_graphs: bool
    adapters: list[Path]

    def load(self, device: torch.device, rank: Rank = ALONE) -> Runner:
        program = program_of(self.checkpoint, rank)
        given = program, self.checkpoint, device, self.dtype, rank, loras_of(program, self.adapters)
        if not self.in_triton:
            return TorchRunner(*given)
        # Imported only here, since a machine without a GPU need not have Triton.
        from torchberry.engine.runners.cuda.runner import CudaRunner

        return CudaRunner(*given, self.in_fp8, graph_recorder(device) if self.has_graphs else None)
