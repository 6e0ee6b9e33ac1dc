"""Every kernel builds for real GPUs, as it is launched for real models' shapes."""

import json
import os
import subprocess
import sys

import pytest

KERNELS = {"_embed", "_add_rms_norm", "_rotate_and_cache", "_attend", "_merge", "_gated_silu"}


@pytest.mark.parametrize(
    ("capability", "shape", "dtype", "products", "spill"),
    [
        ("80", "qwen3-0.6b", "float16", {"mma.sync"}, 64),
        ("90", "llama-3.1-8b", "bfloat16", {"mma.sync", "wgmma"}, 0),
    ],
)
def test_every_kernel_compiles(pytestconfig, tmp_path, capability, shape, dtype, products, spill):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.rigs.compiler", capability, shape, dtype]
    run = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    kernels = [json.loads(line) for line in run.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["first_used"] == "trial", "it would be compiled while requests wait"
        assert kernel["shared_bytes"] <= 99 * 1024 and kernel["wide_loads"]
        assert not kernel["rough_angles"]
    attention = [kernel for kernel in kernels if kernel["name"] == "_attend"]
    assert {kernel["tensor_cores"] for kernel in attention} == products
    assert all(kernel["pipelined"] and kernel["stack_bytes"] <= spill for kernel in attention)
