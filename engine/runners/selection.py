"""Picks the fastest runner that fully implements a model."""

from pathlib import Path
from typing import Any

import torch

from api.archive import EngineSettings
from api.errors import ModelLoadError
from api.machine import usable_cores
from engine.runners.cuda.settings import use_gpu
from engine.runners.cuda.trial import fastest
from engine.runners.interface import Runner
from engine.runners.native import binding
from engine.runners.native.architecture import read_architecture, why_not_native
from engine.runners.native.cpu import CpuRunner
from engine.runners.native.forward import TorchRunner
from engine.runners.native.weights import Checkpoint
from engine.runners.parallel.group import Group
from engine.runners.parallel.leader import Leader
from engine.runners.parallel.rank import Rank

GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "MTModel", "DecoderModel")


def select_runner(
    folder: Path, config: Any, device: torch.device, settings: EngineSettings
) -> Runner:
    # transformers would put an untrained head on any encoder or classifier, and write nonsense.
    if config.architectures and not any(name.endswith(GENERATING) for name in config.architectures):
        raise ModelLoadError(f"it is a {config.architectures[0]}, which cannot generate text")
    threads = settings.threads or usable_cores()
    torch.set_num_threads(threads)
    if device.type == "cuda":
        use_gpu(device)
    foreign, ranks = why_not_native(config), settings.tensor_parallel
    if settings.quantize and (obstacle := _why_no_kernel(foreign, ranks, device)):
        raise ModelLoadError(
            f"--quantize {settings.quantize} is for the native CPU kernel, and {obstacle}"
        )
    if foreign and ranks > 1:
        raise ModelLoadError(f"--tensor-parallel is for the native runner, which lacks {foreign}")
    if foreign:
        # Imported only here, since transformers' model code takes seconds and much memory.
        from engine.runners.general.probe import load_runner

        return load_runner(folder, config, device)
    shape = read_architecture(config)
    if ranks > 1:
        Rank(0, ranks).heads(shape.heads, shape.kv_heads)  # refuses before any process starts
        devices, each = _devices(device, ranks), max(1, threads // ranks)
        return Leader(Group(folder, shape, devices, each, tries_triton(device)))
    checkpoint = Checkpoint(folder, shape)
    if tries_triton(device):
        return fastest(TorchRunner(shape, checkpoint, device))
    if instruction_sets := binding.instruction_sets():
        torch.set_num_threads(1)  # torch's idle threads would spin on the kernel's cores
        return CpuRunner(shape, checkpoint, instruction_sets[0], threads, settings.quantize)
    plain = TorchRunner(shape, checkpoint, device)
    plain.explain(", as no C++ compiler built the kernel")
    return plain


def tries_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def _why_no_kernel(foreign: str | None, ranks: int, device: torch.device) -> str | None:
    obstacles = {
        f"that lacks {foreign}": foreign,
        "this worker has a GPU": device.type != "cpu",
        "--tensor-parallel does not use that": ranks > 1,
        "no C++ compiler built that": not binding.instruction_sets(),
    }
    return next((obstacle for obstacle, stands in obstacles.items() if stands), None)


def _devices(first: torch.device, count: int) -> list[torch.device]:
    if first.type != "cuda":
        return [first] * count
    return [torch.device("cuda", first.index + rank) for rank in range(count)]
