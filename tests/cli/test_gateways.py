"""Real gateways that share a real store, in front of one TorchServe."""

import contextlib
import itertools
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import WebSocketException

from tests.rigs.faults import SELECTION, holding, seeded, undisturbed, written
from tests.rigs.server import serve_backends, wait_until
from tests.rigs.store import Meter

PER_MINUTE = 600_000


class Fleet:
    """Two gateways, and clients that connect again to whichever is up, as graphql-ws does."""

    def __init__(self, stack, folder, table, store):
        self._stack, self._folder, self._table = stack, folder, table
        self._flags = "--redis-url", store.url, "--tokens-per-minute", PER_MINUTE
        self._names = itertools.count()
        self.gateways = [self._start(), self._start()]
        self.chunks, self.cut = {}, {}
        """Of each stream's present connection; and what each showed when it was cut."""

    def _start(self):
        folder = self._folder / str(next(self._names))
        serving = serve_backends(folder, [self._table], *self._flags, "--drain-seconds", 0.1)
        return self._stack.enter_context(serving)

    def read(self, number, field, input):
        input = input | {"key": str(uuid.uuid4())}
        for turn in range(number, number + 1000):
            self.chunks[number] = chunks = []
            try:
                gateway = self.gateways[turn % 2]
                for chunk in gateway.subscribe(field, input, SELECTION):
                    chunks.append(chunk)
                return chunks
            except (OSError, WebSocketException):
                self.cut.setdefault(number, []).append(written(chunks))
                time.sleep(0.05)
        pytest.fail("No gateway came back.")

    def replace(self, index, number):
        self.gateways[index].process.send_signal(number)
        assert self.gateways[index].process.wait(60) in (0, -signal.SIGKILL)
        self.gateways[index] = self._start()


@pytest.fixture
def fleet(faulty, store, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, tmp_path, faulty.table, store)
    wait_until(lambda: faulty.load() == (0, 0))


@contextlib.contextmanager
def metered(store):
    meter, over = Meter(store, "", PER_MINUTE, time.time), threading.Event()

    def keep_owing():
        while not over.wait(1):
            meter.keep_owing()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(keep_owing)
        try:
            yield meter
        finally:
            over.set()


def test_sixteen_streams_outlive_a_kill_of_each_gateway_and_a_rolling_restart(
    fleet, store, switches, sixteen, right
):
    def cost():
        """The charge for an undisturbed run, once it has settled."""
        before = meter.tokens
        undisturbed(fleet.gateways[1], sixteen)
        time.sleep(0.3)
        return meter.tokens - before

    def under_way():
        shown = (any(c["tokens"] for c in fleet.chunks.get(n, ())) for n in range(16) if n != 13)
        return all(shown)  # a search shows nothing until its end

    with metered(store) as meter, ThreadPoolExecutor(16) as pool:
        price = cost()
        for number in (signal.SIGKILL, signal.SIGTERM):
            before, fleet.chunks, fleet.cut = meter.tokens, {}, {}
            with holding(switches):
                readers = [pool.submit(fleet.read, n, *each) for n, each in enumerate(sixteen)]
                for index in (0, 1):
                    wait_until(under_way, 120)
                    fleet.replace(index, number)
            results = [written(reader.result()) for reader in readers]
            assert results == right
            assert len(fleet.cut) >= 14
            for stream, cuts in fleet.cut.items():
                for index, (text, *_) in (item for cut in cuts for item in cut.items()):
                    assert results[stream][index][0].startswith(text)
            wait_until(lambda before=before: meter.tokens - before == price, 10)
            lines = [line for gateway in fleet.gateways for line in gateway.requests()]
            assert any(line.get("carried_tokens") for line in lines)

    store.kill()
    keyed = [("completion", seeded(0) | {"key": str(uuid.uuid4())})]
    for gateway in fleet.gateways:
        assert undisturbed(gateway, keyed) == undisturbed(gateway, sixteen[:1]) == right[:1]
        assert "The store is down" in gateway.output.read_text()
        assert gateway.metric("store_up") == 0
