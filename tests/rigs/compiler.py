"""Compiles what the CUDA runner launches, for a GPU that is not there.

`python -m tests.rigs.compiler CAPABILITY SHAPE DTYPE [CHANGES]` prints a line of JSON for each
kernel. The runner takes real steps on tensors that have no values, so Triton specializes as in
service. CHANGES are to the shape's config, as JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from benchmarks.random_models import config_of
from tests.rigs.engine import logits_of
from torchberry.engine.cache.sequence import Segment
from torchberry.engine.cache.spec import Capacity, pages_for
from torchberry.engine.models import program_of
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.runners import trial
from torchberry.engine.runners.cuda.runner import CudaRunner
from torchberry.engine.runners.plain_torch import TorchRunner


class HollowCheckpoint(Checkpoint):
    def read(self, _name, *sizes):
        return torch.empty(sizes, device="meta")


def hollow_runner(config, dtype):
    checkpoint = HollowCheckpoint(None, config, {})
    runner = CudaRunner(
        TorchRunner(program_of(checkpoint), checkpoint, torch.device("meta"), dtype)
    )
    runner.allocate(Capacity.of_each(64))
    return runner


def batch_of(spans):
    return [Segment([0] * end, past, end, [0] * pages_for(end), True) for past, end in spans]


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(usage["REG"]),
        "stack_bytes": int(usage["STACK"]),
        "wide_loads": bool(re.search(r"ld\.global\S*\.v[24]|cp\.async\.cg", ptx)),
        "rough_angles": "cos.approx" in ptx,
        "pipelined": "cp.async.cg" in ptx,
        "tensor_cores": next((kind for kind in ("wgmma", "mma.sync") if kind in ptx), None),
    }


def main(capability, shape, dtype, changes="{}"):
    target = GPUTarget("cuda", int(capability), 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    kernels, launch, phase = {}, JITFunction.run, "trial"

    def compile_only(function, *arguments, warmup, **options):
        kernel = launch(function, *arguments, warmup=True, **options)
        kernels.setdefault(kernel.hash, (kernel, phase))

    JITFunction.run = compile_only
    config = config_of(shape, num_hidden_layers=2, **json.loads(changes))
    runner = hollow_runner(config, getattr(torch, dtype))
    logits_of(runner, batch_of(ends[:2] for ends in trial.ENDS))
    phase = "service"
    for singles in (0, 1, 3, 16, 255, 257):
        for prompts in ([], [(0, 2)], [(16, 32), (5, 2037)]):
            if batch := batch_of([(40 * i, 40 * i + 1) for i in range(singles)] + prompts):
                logits_of(runner, batch)
    for kernel, first_used in kernels.values():
        print(json.dumps(describe(kernel) | {"first_used": first_used}))


if __name__ == "__main__":
    main(*sys.argv[1:])
