import logging
import signal

import pytest

from tests.rigs.scripted import until
from torchberry.gateway.store import connection
from torchberry.gateway.store.connection import Store, StoreDown

pytestmark = pytest.mark.anyio

WRITE = "return redis.call('INCR', KEYS[1])"
FAULTS = {
    "killed": (lambda store: store.kill(), lambda store: store.start()),
    "frozen": (
        lambda store: store.process.send_signal(signal.SIGSTOP),
        lambda store: store.process.send_signal(signal.SIGCONT),
    ),
    "full": (
        lambda store: store.client.config_set("maxmemory", 1),
        lambda store: store.client.config_set("maxmemory", 0),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_an_outage_is_logged_once_and_so_is_its_end(fault, store, caplog, monkeypatch):
    monkeypatch.setattr(connection, "PROBE_SECONDS", 0.01)
    monkeypatch.setattr(logging.getLogger("torchberry"), "propagate", True)
    strike, mend = FAULTS[fault]
    async with Store(store.url) as client:
        assert await client.run(WRITE, ["a"], []) == 1
        strike(store)
        for _ in range(50):
            with pytest.raises(StoreDown):
                await client.run(WRITE, ["a"], [])
        mend(store)
        await until(lambda: client.is_up)
        assert await client.run(WRITE, ["b"], []) == 1
    said = [record.message[:17] for record in caplog.records if record.name == "torchberry"]
    assert said == ["The store is down", "The store is back"]
