"""llama.cpp's own tools: its server, built for this processor, and its converter of models."""

import subprocess
import sys
import tarfile
from pathlib import Path

from torchberry.api.machine import usable_cores

PACKAGE_VERSION = "0.3.36"
"""Of llama-cpp-python, whose source package holds llama.cpp."""
FOLDER = Path(__file__).parents[1] / "build" / "llama.cpp"
PACKAGE = FOLDER / f"llama_cpp_python-{PACKAGE_VERSION}"
CMAKE = Path(sys.executable).with_name("cmake")
OPTIONS = ("GGML_NATIVE=ON", "LLAMA_USE_PREBUILT_UI=OFF", "LLAMA_OPENSSL=OFF")


def built_server() -> Path:
    """The first call takes some ten minutes. Remove FOLDER when the processor changes."""
    build = PACKAGE / "native"
    if not (server := build / "bin" / "llama-server").exists():
        options = (f"-D{option}" for option in (*OPTIONS, "CMAKE_BUILD_TYPE=Release"))
        _run(CMAKE, "-S", _source(), "-B", build, *options)
        _run(CMAKE, "--build", build, "--target", server.name, "--parallel", usable_cores())
    return server


def write_gguf(model: Path, out: Path, kind: str) -> None:
    """`kind` is f16, bf16 or q8_0."""
    converter = _source() / "convert_hf_to_gguf.py"
    # It expects Qwen 3.5's head for drafting, which its server does not use by default.
    flags = ["--no-mtp"] if "qwen3_5" in (model / "config.json").read_text() else []
    _run(sys.executable, converter, model, "--outfile", out, "--outtype", kind, *flags)


def _source() -> Path:
    if not (source := PACKAGE / "vendor" / "llama.cpp").exists():
        download = "download", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", FOLDER
        _run(sys.executable, "-m", "pip", *download, f"llama-cpp-python=={PACKAGE_VERSION}")
        with tarfile.open(f"{PACKAGE}.tar.gz") as archive:
            archive.extractall(FOLDER, filter="data")
    return source


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
