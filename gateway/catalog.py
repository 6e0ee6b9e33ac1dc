"""What TorchServe serves, read from its management API when someone asks."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any

from api.errors import ErrorCode, error
from gateway.backend import Backend, BackendError, ModelGone
from gateway.link import Link

FRESH_SECONDS = 1.0


@dataclass(frozen=True)
class Entry:
    link: Link
    is_default_version: bool
    has_ready_worker: bool


class Catalog:
    def __init__(self, backend: Backend, default_model: str, aliases: dict[str, str]) -> None:
        """`aliases` gives further names, such as a full hub id, to served models."""
        self.default_model = default_model
        self._backend = backend
        self._aliases = aliases
        self._entries: dict[tuple[str, str], Entry] = {}
        self._read_at = -FRESH_SECONDS
        self._reading: asyncio.Task[None] | None = None
        self._reachable = False

    @property
    def links(self) -> list[Link]:
        return [entry.link for entry in self._entries.values()]

    async def entries(self) -> list[Entry]:
        """While TorchServe cannot be asked, its last answer stands."""
        if time.monotonic() - self._read_at >= FRESH_SECONDS:
            if not self._reading or self._reading.done():
                self._reading = asyncio.create_task(self._read())
            await asyncio.shield(self._reading)
        return list(self._entries.values())

    async def find(self, model: str | None) -> Link:
        name, _, version = (model or self.default_model).strip().partition("@")
        name = self._aliases.get(name, name)
        entries = await self.entries()
        for entry in entries:
            matches = entry.link.version == version if version else entry.is_default_version
            if entry.link.name == name and matches:
                return entry.link
        if not self._reachable:
            raise error(ErrorCode.UNAVAILABLE, "TorchServe is not answering.")
        served = ", ".join(f"{entry.link.name}@{entry.link.version}" for entry in entries)
        message = f"That model is not served. These are: {served or 'none'}."
        raise error(ErrorCode.MODEL_NOT_FOUND, message, "model")

    async def _read(self) -> None:
        try:
            entries = {}
            for model in (await self._backend.manage("GET", "/models", limit=100))["models"]:
                with contextlib.suppress(ModelGone):
                    name = model["modelName"]
                    for version in await self._backend.manage("GET", f"/models/{name}/all"):
                        is_default = version["modelUrl"] == model["modelUrl"]
                        entries[name, version["modelVersion"]] = self._entry(version, is_default)
            self._entries, self._reachable = entries, True
        except BackendError:
            self._reachable = False
        self._read_at = time.monotonic()

    def _entry(self, description: dict[str, Any], is_default: bool) -> Entry:
        key = description["modelName"], description["modelVersion"]
        link = self._entries[key].link if key in self._entries else Link(self._backend, *key)
        ready = sum(worker["status"] == "READY" for worker in description["workers"])
        link.ledger.worker_count = max(1, ready)
        return Entry(link, is_default, ready > 0)
