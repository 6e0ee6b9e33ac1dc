"""Loads a model on the path that its plan names, once that path has proved itself."""

from dataclasses import replace

import torch

from torchberry.api.errors import ModelLoadError
from torchberry.api.machine import usable_cores
from torchberry.engine.devices.cuda import use_gpu
from torchberry.engine.kernel import binding
from torchberry.engine.loading.int4 import int4_matrices
from torchberry.engine.loading.kernel_check import first_sound_kernel
from torchberry.engine.loading.plan import LoadPlan, ServingPath, plan_loading
from torchberry.engine.runners.cpu import CpuRunner
from torchberry.engine.runners.cuda.trial import fastest
from torchberry.engine.runners.interface import Runner
from torchberry.engine.runners.parallel.group import Group
from torchberry.engine.runners.parallel.leader import Leader
from torchberry.engine.runners.plain_torch import TorchRunner
from torchberry.engine.sampling import probs


def load_runner(plan: LoadPlan) -> tuple[Runner, LoadPlan]:
    """And the plan that was followed, which differs if a kernel failed its check."""
    threads = plan.settings.threads or usable_cores()
    torch.set_num_threads(threads)
    if plan.device.type == "cuda":
        use_gpu(plan.device)
    kernel, failed = first_sound_kernel(plan)
    note = ""
    if failed and plan.settings.kernel:
        raise ModelLoadError(f"the {failed[0]} kernel gives wrong results here. Choose another")
    if failed:
        plan = plan_loading(plan.checkpoint, plan.settings, plan.device, [kernel] if kernel else [])
        note = f", as the {' and '.join(failed)} kernel failed its check"
    elif plan.path is ServingPath.TORCH and not binding.instruction_sets():
        note = ", as no C++ compiler built the kernel"
    probs.use_kernel(kernel)
    runner = _load(plan, kernel, threads)
    runner.info = replace(runner.info, description=runner.info.description + note)
    return runner, plan


def _load(plan: LoadPlan, kernel: str | None, threads: int) -> Runner:
    checkpoint, device, dtype, ranks = (
        plan.checkpoint,
        plan.device,
        plan.dtype,
        plan.settings.tensor_parallel,
    )
    uses_triton = plan.path is ServingPath.TRITON
    if plan.program is None:
        from torchberry.engine.runners.transformers.probe import fastest_runner

        return fastest_runner(checkpoint, device, dtype, kernel)
    if ranks > 1:
        each = max(1, threads // ranks)
        return Leader(Group(checkpoint, dtype, _devices(device, ranks), each, uses_triton))
    if kernel:
        workspace, quantize = binding.Workspace(kernel, threads), plan.settings.quantize
        packed = int4_matrices(plan.program, checkpoint, workspace) if quantize == "int4" else {}
        torch.set_num_threads(1)  # torch's idle threads would spin on the kernel's cores
        return CpuRunner(plan.program, checkpoint, workspace, quantize, dtype, packed)
    plain = TorchRunner(plan.program, checkpoint, device, dtype)
    return fastest(plain) if uses_triton else plain


def _devices(first: torch.device, count: int) -> list[torch.device]:
    if first.type != "cuda":
        return [first] * count
    return [torch.device("cuda", first.index + rank) for rank in range(count)]
