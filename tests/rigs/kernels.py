"""The kernels that this machine can test: its own, and AMX's with its registers in software."""

import contextlib
import functools
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from torchberry.engine.kernel import binding

AMX, SOFTWARE_AMX = "AMX BF16", "AMX BF16 in software"
KERNELS = binding.instruction_sets()
if "AVX-512 BF16" in KERNELS and AMX not in KERNELS:
    KERNELS.append(SOFTWARE_AMX)


@contextlib.contextmanager
def kernel_named(kernel):
    """Gives the name by which a workspace can be opened on it meanwhile."""
    if kernel == SOFTWARE_AMX:
        with mock.patch.object(binding, "library", _with_software_amx):
            yield AMX
    else:
        yield kernel


@functools.cache
def _with_software_amx():
    flags = "-std=c++17 -O2 -shared -fPIC -pthread -ffp-contract=off -fno-strict-aliasing -w"
    source, headers = (
        Path(__file__).with_name("software_amx.cpp"),
        Path(binding.__file__).with_name("src"),
    )
    with tempfile.TemporaryDirectory() as work:
        file = f"{work}/kernel.so"
        subprocess.run(["c++", *flags.split(), "-I", headers, source, "-o", file], check=True)
        return binding.open_library(file)
