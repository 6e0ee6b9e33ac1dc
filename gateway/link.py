"""The loop of calls that carries one model version's ledger to TorchServe and back."""

import asyncio
import time

from api.errors import ErrorCode, Failure, as_failure
from api.exchange import Call
from api.requests import Request
from gateway.backend import Backend, BackendError, ModelGone, WorkerDied
from gateway.ledger import Item, Ledger, Listener


class Link:
    def __init__(self, backend: Backend, name: str, version: str) -> None:
        self.name = name
        self.version = version
        self.ledger = Ledger()
        self._backend = backend
        self._calls: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._replied = asyncio.Event()

    def add(self, request: Request, listener: Listener) -> Item:
        item = self.ledger.add(request, listener, time.monotonic())
        self._plan_next_call()
        return item

    def cancel(self, item: Item) -> None:
        self.ledger.cancel(item, time.monotonic())
        self._plan_next_call()

    async def probe(self, seconds: float) -> bool:
        """Asks the workers for their facts and load. False if none answers in time."""
        began = time.monotonic()
        self.ledger.call_every_worker(began)
        self._plan_next_call()
        try:
            async with asyncio.timeout(seconds):
                while self.ledger.owes_calls(began):
                    self._replied.clear()
                    await self._replied.wait()
        except TimeoutError:
            pass
        return self.ledger.last_answered >= began

    def close(self, failure: Failure) -> None:
        self.ledger.fail_all(failure)
        self._plan_next_call()

    def _plan_next_call(self) -> None:
        # Even a call that is due now goes by the timer, so that work arriving together shares it.
        if self._timer:
            self._timer.cancel()
        seconds = self.ledger.seconds_to_next_call(time.monotonic())
        loop = asyncio.get_running_loop()
        self._timer = None if seconds is None else loop.call_later(seconds, self._open_call)

    def _open_call(self) -> None:
        task = asyncio.create_task(self._call(self.ledger.open_call(time.monotonic())))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        self._plan_next_call()

    async def _call(self, call: Call) -> None:
        try:
            reply = await self._backend.exchange(self.name, self.version, call)
        except Exception as problem:
            self.ledger.on_failure(call, time.monotonic(), isinstance(problem, WorkerDied))
            if isinstance(problem, ModelGone):
                message = f"The model {self.name} is no longer served."
                self.close(Failure(ErrorCode.MODEL_NOT_FOUND, message, "model"))
            elif not isinstance(problem, BackendError):  # the worker does not speak the exchange
                self.close(as_failure(problem))
        else:
            self.ledger.on_reply(call, reply, time.monotonic())
        self._replied.set()
        self._plan_next_call()
