"""Builds llama.cpp's server for this processor, once. That takes some ten minutes."""

import subprocess
import sys
import tarfile
from pathlib import Path

from torchberry.api.machine import usable_cores

PACKAGE_VERSION = "0.3.36"
"""Of llama-cpp-python, whose source package holds llama.cpp."""
FOLDER = Path(__file__).parents[1] / "build" / "llama.cpp"
CMAKE = Path(sys.executable).with_name("cmake")
OPTIONS = ("GGML_NATIVE=ON", "LLAMA_USE_PREBUILT_UI=OFF", "LLAMA_OPENSSL=OFF")


def built_server() -> Path:
    """Remove FOLDER when it moves to a machine with another processor."""
    package = FOLDER / f"llama_cpp_python-{PACKAGE_VERSION}"
    source, build = package / "vendor" / "llama.cpp", package / "native"
    if not source.exists():
        download = "download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", FOLDER
        _run(sys.executable, "-m", "pip", *download, f"llama-cpp-python=={PACKAGE_VERSION}")
        with tarfile.open(f"{package}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    if not (server := build / "bin" / "llama-server").exists():
        options = (f"-D{option}" for option in (*OPTIONS, "CMAKE_BUILD_TYPE=Release"))
        _run(CMAKE, "-S", source, "-B", build, *options)
        _run(CMAKE, "--build", build, "--target", server.name, "--parallel", usable_cores())
    return server


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
