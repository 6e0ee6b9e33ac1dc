"""Picks the fastest path that fully implements a model, and loads it there."""

from dataclasses import dataclass, replace

import torch

from torchberry.api.archive import EngineSettings
from torchberry.api.errors import ModelLoadError
from torchberry.api.machine import usable_cores
from torchberry.engine.devices.cuda import use_gpu
from torchberry.engine.devices.memory import spare_memory
from torchberry.engine.devices.rank import Rank
from torchberry.engine.kernel import binding
from torchberry.engine.loading import kernel_check
from torchberry.engine.network.checkpoint import Checkpoint, dtype_name
from torchberry.engine.network.config import read_architecture, why_not_native
from torchberry.engine.network.weights import WeightLoader
from torchberry.engine.runners.cpu import CpuRunner, bytes_per_weight
from torchberry.engine.runners.cuda.trial import fastest
from torchberry.engine.runners.interface import Runner
from torchberry.engine.runners.parallel.group import Group
from torchberry.engine.runners.parallel.leader import Leader
from torchberry.engine.runners.plain_torch import TorchRunner
from torchberry.engine.sampling import probs


@dataclass(frozen=True)
class LoadPlan:
    """How a model is to be loaded. Making one reads no weights."""

    checkpoint: Checkpoint
    settings: EngineSettings
    device: torch.device
    kernels: list[str]
    """The CPU kernels that may be used, the best first."""

    @property
    def foreign(self) -> str | None:
        """What the native runner lacks for it."""
        return why_not_native(self.checkpoint.config)

    @property
    def uses_kernel(self) -> bool:
        return bool(self.kernels) and not self.foreign and self.settings.tensor_parallel == 1

    @property
    def dtype(self) -> torch.dtype:
        """Few processors have 16-bit products that torch uses, and widening loses nothing."""
        if self.settings.dtype:
            return getattr(torch, self.settings.dtype)  # type: ignore[no-any-return]
        widens = self.device.type == "cpu" and not self.uses_kernel
        return torch.float32 if widens else self.checkpoint.dtype

    @property
    def weight_bytes(self) -> int:
        """On each of its devices."""
        each: float = self.dtype.itemsize
        if self.uses_kernel:
            each = bytes_per_weight(self.kernels[0], self.dtype, self.settings.quantize)
        sharers = self.settings.tensor_parallel if self.device.type == "cuda" else 1
        return int(self.checkpoint.parameters * each / sharers)

    @property
    def summary(self) -> str:
        size = self.weight_bytes
        held = f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"
        form = self.settings.quantize or dtype_name(self.dtype)
        return f"{self.checkpoint.summary}, which take {held} as {form}"

    @property
    def path(self) -> str:
        if self.foreign:
            return f"transformers, as the native runner lacks {self.foreign}"
        if self.uses_kernel:
            return "the native CPU kernel"
        return "the Triton kernels" if tries_triton(self.device) else "the torch forward pass"

    def check_settings(self) -> None:
        settings, foreign, ranks = self.settings, self.foreign, self.settings.tensor_parallel
        if settings.quantize and settings.dtype:
            raise ModelLoadError("--quantize and --dtype both say how to keep weights. Give one")
        if settings.quantize and not self.uses_kernel:
            obstacles = {
                f"that lacks {foreign}": foreign,
                "this worker has a GPU": self.device.type != "cpu",
                "--tensor-parallel does not use that": ranks > 1,
                "none is in use here": True,
            }
            obstacle = next(obstacle for obstacle, stands in obstacles.items() if stands)
            raise ModelLoadError(
                f"--quantize {settings.quantize} is for the native CPU kernel, and {obstacle}"
            )
        if foreign and ranks > 1:
            raise ModelLoadError(
                f"--tensor-parallel is for the native runner, which lacks {foreign}"
            )
        if ranks > 1:
            shape = read_architecture(self.checkpoint.config)
            Rank(0, ranks).heads(shape.heads, shape.kv_heads)

    def check_memory(self) -> None:
        advice = "Free some, or serve a smaller model"
        if self.uses_kernel and not self.settings.quantize:
            advice = f"With --quantize int8 it takes {self.checkpoint.parameters / 1e9:.1f} GB"
        elif self.dtype.itemsize > 2:
            advice = f"--dtype bfloat16 takes half of what {dtype_name(self.dtype)} does"
        spare_memory(self.device, self.weight_bytes, advice)


def plan_loading(
    checkpoint: Checkpoint, device: torch.device, settings: EngineSettings
) -> LoadPlan:
    kernels = kernel_check.candidates(settings.kernel)
    plan = LoadPlan(checkpoint, settings, device, [] if tries_triton(device) else kernels)
    plan.check_settings()
    plan.check_memory()
    return plan


def load_runner(plan: LoadPlan) -> Runner:
    threads = plan.settings.threads or usable_cores()
    torch.set_num_threads(threads)
    if plan.device.type == "cuda":
        use_gpu(plan.device)
    plan, failed = _with_sound_kernel(plan)
    probs.use_kernel(next(iter(plan.kernels), None))
    runner = _load(plan, threads)
    note = f", as the {' and '.join(failed)} kernel failed its check" if failed else ""
    if plan.device.type == "cpu" and not plan.foreign and not binding.instruction_sets():
        note = ", as no C++ compiler built the kernel"
    runner.info = replace(runner.info, description=runner.info.description + note)
    return runner


def tries_triton(device: torch.device) -> bool:
    return device.type == "cuda"


def _with_sound_kernel(plan: LoadPlan) -> tuple[LoadPlan, list[str]]:
    """And the kernels that failed their check."""
    settings, checkpoint = plan.settings, plan.checkpoint
    shape = None if plan.foreign else read_architecture(checkpoint.config)
    dtype = plan.dtype if plan.uses_kernel else checkpoint.dtype
    kernel, failed = kernel_check.first_sound(plan.kernels, shape, dtype, settings.quantize)
    if failed and settings.kernel:
        raise ModelLoadError(f"the {failed[0]} kernel gives wrong results here. Choose another")
    plan = replace(plan, kernels=[kernel] if kernel else [])
    plan.check_settings()
    plan.check_memory()
    return plan, failed


def _load(plan: LoadPlan, threads: int) -> Runner:
    checkpoint, device, ranks = plan.checkpoint, plan.device, plan.settings.tensor_parallel
    if plan.foreign:
        # Imported only here, since transformers' model code takes seconds and much memory.
        from torchberry.engine.runners.transformers.probe import load_runner

        return load_runner(checkpoint, device, plan.dtype, next(iter(plan.kernels), None))
    shape = read_architecture(checkpoint.config)
    if ranks > 1:
        devices, each = _devices(device, ranks), max(1, threads // ranks)
        return Leader(Group(checkpoint, shape, plan.dtype, devices, each, tries_triton(device)))
    loader = WeightLoader(checkpoint, shape)
    if tries_triton(device):
        return fastest(TorchRunner(loader, device, plan.dtype))
    if plan.uses_kernel:
        torch.set_num_threads(1)  # torch's idle threads would spin on the kernel's cores
        return CpuRunner(loader, plan.kernels[0], threads, plan.settings.quantize, plan.dtype)
    return TorchRunner(loader, device, plan.dtype)


def _devices(first: torch.device, count: int) -> list[torch.device]:
    if first.type != "cuda":
        return [first] * count
    return [torch.device("cuda", first.index + rank) for rank in range(count)]
