"""What every rank does to become part of one model, and then on its leader's word."""

import datetime
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import distributed

from torchberry.engine.devices.cuda import use_gpu
from torchberry.engine.devices.memory import spare_memory
from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import program_of
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.runners.cuda.trial import fastest
from torchberry.engine.runners.interface import Runner
from torchberry.engine.runners.plain_torch import TorchRunner

PATIENCE = datetime.timedelta(minutes=10)
"""For another rank. One that dies is noticed at once, by other means."""


@dataclass(frozen=True)
class Group:
    checkpoint: Checkpoint
    dtype: torch.dtype
    devices: list[torch.device]
    threads: int
    """For each rank."""
    tries_triton: bool

    def load(self, index: int) -> TorchRunner:
        device = self.devices[index]
        torch.set_num_threads(self.threads)
        if device.type == "cuda":
            use_gpu(device)
        rank = Rank(index, len(self.devices))
        program = program_of(self.checkpoint, rank)
        spare_memory(device, program.parameters * self.dtype.itemsize)
        return TorchRunner(program, self.checkpoint, device, self.dtype, rank)

    def join(self, plain: TorchRunner, meeting_place: Path) -> Runner:
        """The ranks meet through a file, and listen on loopback only."""
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")
        on_gpu = plain.device.type == "cuda"
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo",
            init_method=meeting_place.as_uri(),
            rank=plain.rank.index,
            world_size=plain.rank.count,
            timeout=PATIENCE,
            device_id=plain.device if on_gpu else None,
        )
        return fastest(plain) if self.tries_triton else plain
