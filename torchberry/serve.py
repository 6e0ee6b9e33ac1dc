"""`torchberry serve`, from the first download to the last process."""

import asyncio
import contextlib
import gc
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import uvloop
from rich.console import Console

from api.archive import EngineSettings
from api.errors import ModelLoadError
from api.machine import available_memory
from gateway.backend import Backend, BackendError
from gateway.gateway import Gateway
from torchberry import state
from torchberry.doors import Doors, open_doors
from torchberry.gpus import worker_count
from torchberry.packaging import package
from torchberry.ports import LOOPBACK, listen
from torchberry.problems import CommandError
from torchberry.renewal import keep_keys_fresh
from torchberry.sources import Source, fetch
from torchberry.templates import read_template
from torchberry.torchserve import TorchServe, run_torchserve

DEFAULT_PORT, DEFAULT_GRPC_PORT, DEFAULT_MANAGEMENT_PORT = 8000, 50051, 8081
START_SECONDS = 60
OVERHEAD_BYTES = 700 << 20
"""What the JVM and a worker take before any weights."""
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

console = Console(highlight=False, markup=False, soft_wrap=True)


@dataclass(frozen=True)
class Settings:
    models: list[Source]
    host: str
    port: int
    grpc_port: int | None
    management_port: int | None
    state_dir: Path | None
    allowed_origins: list[str]
    engine: EngineSettings
    chat_template: Path | None


def serve(settings: Settings) -> None:
    names = [source.name for source in settings.models]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise CommandError(f"Two models would be served under the name {twice}.")
    for number in _stop_signals():
        signal.signal(number, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listen(settings.host, settings.port, "--port"))
        management_port = _side_port(
            settings, settings.management_port, DEFAULT_MANAGEMENT_PORT, "--management-port"
        )
        grpc_port = _side_port(settings, settings.grpc_port, DEFAULT_GRPC_PORT, "--grpc-port")
        doors = Doors(settings.host, listener, grpc_port or 0, settings.allowed_origins)
        folder = settings.state_dir or state.default_state_dir(listener.getsockname()[1])
        folder = folder.expanduser().absolute()
        stack.enter_context(state.claim(folder))
        _prepare_models(settings, folder / "model_store")
        torchserve = stack.enter_context(run_torchserve(folder, management_port))
        # A second Ctrl-C must not cut the clean-up short.
        for number in STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.SIG_IGN)
        uvloop.run(_run(settings, doors, torchserve))


def _stop_signals() -> list[signal.Signals]:
    hangups_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # as under nohup
    return [number for number in STOP_SIGNALS if number != signal.SIGHUP or not hangups_ignored]


def _side_port(settings: Settings, chosen: int | None, usual: int, flag: str) -> int | None:
    """Only the server on the usual port tries the other usual ports, so none race for them."""
    try:
        if chosen or (chosen is None and settings.port == DEFAULT_PORT):
            listen(LOOPBACK, chosen or usual, flag).close()
            return chosen or usual
    except CommandError:
        if chosen:
            raise
    return None


def _prepare_models(settings: Settings, store: Path) -> None:
    needed = 0
    template = read_template(settings.chat_template) if settings.chat_template else None
    for source in settings.models:
        with _blaming(source):
            console.print(f"Fetching {source.given}")
            files = fetch(source)
            needed += OVERHEAD_BYTES + sum(file.stat().st_size for file in files.weights)
            if needed > (free := available_memory()):
                raise ModelLoadError.too_little_memory(needed, free)
            with _step(f"Packaging {source.name}"):
                package(source.name, files, settings.engine, store, template)


async def _run(settings: Settings, doors: Doors, torchserve: TorchServe) -> None:
    """Serves until a signal comes, or TorchServe ends."""
    stop = asyncio.Event()
    for number in _stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    backend = Backend(torchserve.address)
    jobs = [stop.wait(), _watch(torchserve), keep_keys_fresh(backend)]
    jobs.append(_answer(settings, doors, torchserve, backend))
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await backend.close()


async def _watch(torchserve: TorchServe) -> None:
    while torchserve.process.poll() is None:
        await asyncio.sleep(0.25)
    raise CommandError(f"{torchserve.why_ended()} Its logs are in {torchserve.log.parent}.")


async def _answer(
    settings: Settings, doors: Doors, torchserve: TorchServe, backend: Backend
) -> None:
    with _step("Starting TorchServe"):
        try:
            async with asyncio.timeout(START_SECONDS):
                while not await backend.ping():
                    await asyncio.sleep(0.05)
        except TimeoutError:
            raise CommandError(f"TorchServe did not start. See {torchserve.log.parent}.") from None
    for source in settings.models:
        with _blaming(source), _step(f"Loading {source.name}"):
            await _register(source.name, worker_count(settings.engine), torchserve, backend)

    aliases = {source.given: source.name for source in settings.models}
    gateway = Gateway(backend, settings.models[0].name, aliases)
    for model in await gateway.models():
        if facts := model.facts:
            console.print(f"{model.name}: {facts.runner}; {facts.context_length} tokens of context")
    address = torchserve.address
    console.print(f"Management API: {address.management}, with the keys in {address.key_file}")
    async with open_doors(gateway, doors) as lines:
        gc.freeze()
        console.print("\n".join(lines), style="bold green")
        try:
            await asyncio.Event().wait()
        finally:
            gateway.close()


async def _register(name: str, workers: int, torchserve: TorchServe, backend: Backend) -> None:
    log_offset = torchserve.log.stat().st_size
    try:
        await backend.manage(
            "POST", "/models", None, url=name, initial_workers=workers, synchronous="true"
        )
    except BackendError:
        await asyncio.sleep(0.2)  # for the worker's last words to reach the log
        unknown = f"its worker died while loading, perhaps for lack of memory. See {torchserve.log}"
        raise ModelLoadError(torchserve.load_failure(log_offset) or unknown) from None


@contextlib.contextmanager
def _step(doing: str) -> Iterator[None]:
    with console.status(doing):
        if not console.is_terminal:
            console.print(doing)
        yield


@contextlib.contextmanager
def _blaming(source: Source) -> Iterator[None]:
    try:
        yield
    except ModelLoadError as problem:
        raise CommandError(f"Cannot serve {source.given}: {str(problem).rstrip('.')}.") from None
