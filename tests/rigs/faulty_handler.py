"""An archive's handler file that wraps ours, and misbehaves when files in a folder tell it to."""

import os
import signal
import threading
from pathlib import Path

from torchberry.engine.core import engine
from torchberry.engine.core.batcher import Batcher
from torchberry.handlers import exchange_server
from torchberry.handlers.handler import handle  # noqa: F401

SWITCHES = Path(os.environ["FAULT_SWITCHES"])
POISON_SEED = 666
FREE_STEPS = 12

full, step, submit = exchange_server._Outbox.full.fget, Batcher.step, engine.Engine.submit
poisoned = threading.Event()


def held(item):
    """With `hold`, a generation stops after a few steps, so that a fault finds it under way."""
    item.steps = getattr(item, "steps", 0) + 1
    return full(item) or (item.steps > FREE_STEPS and (SWITCHES / "hold").exists())


def faulty_step(batcher):
    if poisoned.is_set():
        os.kill(os.getpid(), signal.SIGKILL)
    if (SWITCHES / "stick").exists():
        (SWITCHES / "stick").unlink()
        engine.STALL_SECONDS = 2
        threading.Event().wait()
    return step(batcher)


def faulty_submit(engine, request, *others):
    if hasattr(request, "controls") and request.controls.seed == [POISON_SEED]:
        poisoned.set()
    return submit(engine, request, *others)


exchange_server._Outbox.full, Batcher.step, engine.Engine.submit = (
    property(held),
    faulty_step,
    faulty_submit,
)
