"""Picks the fastest runner that fully implements a model."""

from pathlib import Path
from typing import Any

import torch

from api.archive import EngineSettings
from api.errors import ModelLoadError
from api.machine import usable_cores
from engine.runners.interface import Runner
from engine.runners.native import binding
from engine.runners.native.architecture import read_architecture, why_not_native
from engine.runners.native.cpu import CpuRunner
from engine.runners.native.forward import TorchRunner
from engine.runners.native.weights import Checkpoint

GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel", "DecoderModel")


def select_runner(
    folder: Path, config: Any, device: torch.device, settings: EngineSettings
) -> Runner:
    # transformers would put an untrained head on any encoder or classifier, and write nonsense.
    if config.architectures and not any(name.endswith(GENERATING) for name in config.architectures):
        raise ModelLoadError(f"it is a {config.architectures[0]}, which cannot generate text")
    threads = settings.threads or usable_cores()
    torch.set_num_threads(threads)
    if why_not_native(config):
        # Imported only here, since transformers' model code takes seconds and much memory.
        from engine.runners.general.probe import load_runner

        return load_runner(folder, config, device)
    shape = read_architecture(config)
    checkpoint = Checkpoint(folder, shape)
    if device.type != "cpu":
        return TorchRunner(shape, checkpoint, device)
    if instruction_sets := binding.instruction_sets():
        torch.set_num_threads(1)  # torch's idle threads would spin on the kernel's cores
        return CpuRunner(shape, checkpoint, instruction_sets[0], threads, settings.quantize)
    return TorchRunner(shape, checkpoint, device, ", as no C++ compiler built the kernel")
