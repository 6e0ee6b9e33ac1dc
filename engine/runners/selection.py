"""Picks the fastest runner that fully implements a model."""

from pathlib import Path
from typing import Any

import torch

from api.errors import ModelLoadError
from engine.runners.interface import Runner
from engine.runners.native import binding
from engine.runners.native.architecture import read_architecture, why_not_native
from engine.runners.native.cpu import CpuRunner
from engine.runners.native.forward import TorchRunner
from engine.runners.native.weights import Checkpoint


def select_runner(folder: Path, config: Any, device: torch.device, threads: int) -> Runner:
    if feature := why_not_native(config):
        raise ModelLoadError(f"{feature} is not supported")
    shape = read_architecture(config)
    checkpoint = Checkpoint(folder, shape)
    if device.type == "cpu" and (instruction_sets := binding.instruction_sets()):
        torch.set_num_threads(1)  # torch's idle threads would spin on the kernel's cores
        return CpuRunner(shape, checkpoint, instruction_sets[0], threads)
    torch.set_num_threads(threads)
    runner = TorchRunner(shape, checkpoint, device)
    if device.type == "cpu":
        runner.description += ", as no C++ compiler built the kernel at install"
    return runner
