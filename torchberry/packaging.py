"""Packages a model for TorchServe, with torch-model-archiver."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import yaml

from api import archive
from api.errors import ModelLoadError
from torchberry.gpus import placement
from torchberry.sources import Files
from torchberry.templates import give_template

VERSION = "1.0"
# It only imports the installed handler, so that old archives gain from new releases.
HANDLER = "from handlers.handler import handle  # noqa: F401\n"
WORKER_SETTINGS = {"batchSize": 1, "responseTimeout": 5, "startupTimeout": 1800}


def package(
    name: str,
    files: Files,
    settings: archive.EngineSettings,
    store: Path,
    template: str | None = None,
) -> None:
    """Writes the folder form of an archive to `store/name`.

    The weights are linked into it afterwards: the archiver would copy them twice at every start.
    """
    ours = {"format": archive.FORMAT_VERSION, **msgspec.to_builtins(settings)}
    with tempfile.TemporaryDirectory(prefix="torchberry-") as folder:
        work = Path(folder)
        for part in ("files", "staging", "out"):
            (work / part).mkdir()
        for file in files.small:
            shutil.copyfile(file, work / "files" / file.name)
        if template:
            give_template(work / "files", template)
        (work / "torchberry_handler.py").write_text(HANDLER)
        config = {**WORKER_SETTINGS, **placement(settings), archive.SECTION: ours}
        (work / "model-config.yaml").write_text(yaml.safe_dump(config))
        archiver = subprocess.run(
            [
                *(sys.executable, "-m", "model_archiver.model_packaging"),
                *("--model-name", name, "--version", VERSION, "--archive-format", "no-archive"),
                *("--handler", "torchberry_handler.py", "--config-file", "model-config.yaml"),
                *("--extra-files", "files", "--export-path", "out"),
            ],
            cwd=work,
            env=os.environ | {"TMPDIR": str(work / "staging")},  # it stages under a fixed name
            capture_output=True,
            text=True,
        )
        if archiver.returncode:
            raise ModelLoadError(f"torch-model-archiver says: {archiver.stderr.splitlines()[-1]}")
        for file in files.weights:
            (work / "out" / name / file.name).symlink_to(file.resolve())
        shutil.rmtree(store / name, ignore_errors=True)
        shutil.move(work / "out" / name, store / name)
