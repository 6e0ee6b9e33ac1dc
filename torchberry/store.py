"""Puts the models of the command line in the model store, beside those registered earlier."""

import contextlib
import logging
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import msgspec
import yaml
from msgspec.structs import replace

from api.archive import EngineSettings
from api.errors import ModelLoadError
from api.machine import available_memory
from torchberry.archives import Archive, read_archive
from torchberry.gpus import usable_gpus, worker_count
from torchberry.packaging import FIRST_VERSION, WORKER_SETTINGS, config_for, write_folder
from torchberry.problems import CommandError
from torchberry.snapshots import Registered, Registry, read_registry, restorable
from torchberry.sources import Source, fetch
from torchberry.templates import give_template
from torchberry.terminal import blaming, console, step

MARK = "from_command_line.json"
"""In a folder of the store that the command wrote, and so may replace or remove."""
OVERHEAD_BYTES = 700 << 20
"""What the JVM and a worker take before any weights."""


class _Mark(msgspec.Struct, frozen=True):
    version: str
    workers: int


@dataclass(frozen=True)
class Named:
    """A model of the command line."""

    given: str
    name: str
    version: str
    workers: int


def stock(
    state: Path, sources: list[Source], engine: EngineSettings, template: str | None
) -> tuple[list[Named], Registry]:
    """The registry is what TorchServe is to start with. In it, the named have no workers yet."""
    store = state / "model_store"
    earlier = _marks(store)
    packer = _Packer(store, engine, template)
    marks = {
        name: (source, packer.pack(source, name)) for name, source in _by_name(sources).items()
    }
    for name in earlier.keys() - marks.keys():
        packer.remove(name)
    shutil.rmtree(packer.staging, ignore_errors=True)

    before = read_registry(state)
    ours = {*earlier, *marks}
    others = restorable({key: e for key, e in before.items() if e.mar_name not in ours}, store)
    named, registry = [], {}
    for name, (source, mark) in marks.items():
        key, unchanged = (name, mark.version), earlier.get(name)
        if rival := others.pop(key, None):
            told = "%s is no longer served: %s has its name and version."
            logging.getLogger("torchberry").warning(told, rival.mar_name, source.given)
        # What was set through the management API stands until the command line changes.
        rivals = [other for other in others if other[0] == name and others[other].default_version]
        is_default = not (rivals and unchanged and unchanged.version == mark.version)
        if is_default:
            others |= {other: replace(others[other], default_version=False) for other in rivals}
        scaled = before[key].min_workers if key in before and unchanged == mark else 0
        named.append(Named(source.given, name, mark.version, scaled or mark.workers))
        entry = {"marName": name, "defaultVersion": is_default, "minWorkers": 0, "maxWorkers": 0}
        registry[key] = msgspec.convert(entry | {"maxBatchDelay": 1} | WORKER_SETTINGS, Registered)
    return named, registry | others


def _by_name(sources: list[Source]) -> dict[str, Source]:
    named: dict[str, Source] = {}
    for source in sources:
        with blaming(source.given):
            name = read_archive(source.archive).name if source.archive else source.name
        if name in named:
            raise CommandError(f"Two models would be served under the name {name}.")
        named[name] = source
    return named


def _marks(store: Path) -> dict[str, _Mark]:
    marks = {}
    for file in store.glob(f"*/{MARK}"):
        marks[file.parent.name] = _Mark("", 0)  # a power cut may have left the file empty
        with contextlib.suppress(msgspec.DecodeError):
            marks[file.parent.name] = msgspec.json.decode(file.read_bytes(), type=_Mark)
    return marks


class _Packer:
    """Folders enter and leave the store by renaming, so that a crash leaves none half there."""

    def __init__(self, store: Path, engine: EngineSettings, template: str | None) -> None:
        self.staging = store / ".staging"
        self._store, self._engine, self._template = store, engine, template
        self._memory_needed = 0
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir(exist_ok=True)

    def pack(self, source: Source, name: str) -> _Mark:
        target = self._store / name
        with blaming(source.given):
            if target.exists() and not (target / MARK).exists():
                raise ModelLoadError(f"{target} is in the way. Move it, or remove it")
            if source.archive:
                folder, mark = self._unpack(read_archive(source.archive))
            else:
                folder, mark = self._package(source)
        (folder / MARK).write_bytes(msgspec.json.encode(mark))
        if target.exists():
            self.remove(name)
        folder.rename(target)
        return mark

    def remove(self, name: str) -> None:
        shutil.rmtree((self._store / name).rename(self._work() / name))

    def _package(self, source: Source) -> tuple[Path, _Mark]:
        console.print(f"Fetching {source.given}")
        files = fetch(source)
        self._reserve(sum(file.stat().st_size for file in files.weights))
        with step(f"Packaging {source.name}"):
            folder = write_folder(source.name, files, self._engine, self._template, self._work())
        return folder, _Mark(FIRST_VERSION, worker_count(self._engine))

    def _unpack(self, archive: Archive) -> tuple[Path, _Mark]:
        """Flags that were given win over the archive's own settings."""
        self._reserve(archive.size)
        folder, engine = (
            self._work(),
            replace(archive.settings, **msgspec.to_builtins(self._engine)),
        )
        with step(f"Unpacking {archive.file.name}"):
            archive.unpack(folder)
        fetch(Source(str(folder)))  # which names any file that is missing
        if self._template:
            give_template(folder, self._template)
        config = archive.config | config_for(engine)
        (folder / archive.config_file).write_text(yaml.safe_dump(config))
        return folder, _Mark(archive.version, worker_count(engine))

    def _reserve(self, weight_bytes: int) -> None:
        # On their way to a GPU they only pass through. The worker checks the GPU's memory.
        self._memory_needed += OVERHEAD_BYTES + (0 if usable_gpus() else weight_bytes)
        if self._memory_needed > (free := available_memory()):
            raise ModelLoadError.too_little_memory(self._memory_needed, free)

    def _work(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.staging))
