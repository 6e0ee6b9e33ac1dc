"""Keyed streams over gateways that die, pause and restart, with a store that fails."""

import asyncio
import time

import pytest

from tests.rigs.cluster import Node, simulate
from tests.rigs.engine import ids
from tests.rigs.exchange import request_for, right_tokens
from tests.rigs.store import Meter
from torchberry.api.errors import ErrorCode, RequestError
from torchberry.gateway.quotas import Limits

PER_MINUTE = 600_000
LIMITS = Limits(PER_MINUTE, max_generations=100)
STREAMS = 16


class Fleet:
    def __init__(self, cluster):
        self.cluster, self.rng = cluster, cluster.rng
        self.nodes = [Node(cluster, LIMITS) for _ in range(3)]
        self._readers = {}

    async def read(self, seed, length):
        """As a client behind a load balancer, whose connection also drops now and then."""
        await asyncio.sleep(self.rng.random() * 8)
        while True:
            node = self.rng.choice(self.nodes)
            reader = asyncio.create_task(self._read_at(node, seed, length))
            self._readers[reader] = node
            await asyncio.wait([reader], timeout=self.rng.uniform(0.5, 12))
            del self._readers[reader]
            if not reader.cancel() and not reader.cancelled() and reader.result():
                return reader.result()

    async def _read_at(self, node, seed, length):
        try:
            async with node.resumable.generate(
                f"{seed:016}", request_for(seed, length), "ann"
            ) as it:
                return ids(await it.result())
        except RequestError as problem:
            assert problem.failure.code is ErrorCode.UNAVAILABLE

    async def kill(self):
        self._replace().connected.clear()

    async def restart(self):
        await self._replace().shut_down()

    async def pause(self):
        node = self.rng.choice(self.nodes)
        node.connected.clear()
        await asyncio.sleep(self.rng.uniform(0.5, 4))
        node.connected.set()

    async def cut_off_the_store(self):
        self.cluster.store_is_up = False
        await asyncio.sleep(self.rng.uniform(0.1, 4))
        self.cluster.store_is_up = True

    async def empty_the_store(self):
        self.cluster.store.client.flushall()

    def _replace(self):
        node = self.nodes.pop(self.rng.randrange(len(self.nodes)))
        self.nodes.append(Node(self.cluster, LIMITS))
        for reader, at in self._readers.items():
            if at is node:
                reader.cancel()
        return node


async def read_all(fleet, faults):
    """Returns the tokens that they have cost."""
    lengths = [fleet.rng.randint(1, 700) for _ in range(STREAMS)]
    streams = asyncio.gather(*(fleet.read(*each) for each in enumerate(lengths)))
    for _ in range(6):
        await asyncio.sleep(fleet.rng.uniform(0.1, 3))
        await fleet.rng.choice(faults)()
    assert await streams == [right_tokens(*each) for each in enumerate(lengths)]
    return sum(lengths) + STREAMS


async def ends_empty(fleet):
    await asyncio.sleep(12)
    assert not fleet.cluster.engine.jobs
    assert not any(node.gateway.shares.operations for node in fleet.nodes)
    client = fleet.cluster.store.client
    assert all(client.ttl(key) != -1 for key in client.scan_iter())


@pytest.mark.parametrize("seed", range(6))
def test_answers_outlive_their_gateways_and_are_charged_once(seed, store, monkeypatch):
    async def scenario(cluster):
        fleet, meter = Fleet(cluster), Meter(store, "ann", PER_MINUTE, time.time)
        used = await read_all(fleet, [fleet.kill, fleet.restart])
        await ends_empty(fleet)
        assert meter.tokens == used
        assert any(delivered for _, delivered in cluster.engine.taken)

    simulate(scenario, store, monkeypatch, seed)


@pytest.mark.parametrize("seed", range(8))
def test_no_token_is_lost_or_doubled_whatever_fails(seed, store, monkeypatch):
    async def scenario(cluster):
        fleet, cluster.loss = Fleet(cluster), 0.01
        of_the_store = [fleet.cut_off_the_store, fleet.empty_the_store]
        await read_all(fleet, [fleet.kill, fleet.restart, fleet.pause, *of_the_store])
        await ends_empty(fleet)

    simulate(scenario, store, monkeypatch, seed)
