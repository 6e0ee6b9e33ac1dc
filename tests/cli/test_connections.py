"""Connections that are silent, gone or too many, on the command's own HTTP server."""

import asyncio
import contextlib
import ctypes
import json
import socket
import struct

import grpc
import pytest

from tests.rigs.scripted import ScriptedGateway, scripted_site, until, write
from torchberry.api import limits
from torchberry.cli.serve import connections
from torchberry.compat.grpc_server import grpc_server

pytestmark = pytest.mark.anyio
SO_ATTACH_FILTER, BPF_RETURN = 26, 6
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture
async def site(monkeypatch):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.3)
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 1)
    async with scripted_site() as site:
        yield site


@contextlib.asynccontextmanager
async def connected(port, data=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(data)
    with contextlib.closing(writer):
        async with asyncio.timeout(20):
            yield reader, writer


def post(path, body, accept="application/json"):
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Accept: {accept}\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()


def vanish(writer):
    """From now on this end of the connection drops every packet, and so acknowledges none."""
    program = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RETURN, 0, 0, 0))
    described = struct.pack("HP", 1, ctypes.addressof(program))
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, described)


async def test_a_connection_that_sends_nothing_is_closed(site):
    async with connected(site.port) as (reader, _):
        assert await reader.read() == b""


@pytest.mark.parametrize("before", [b"", HEALTH, post("/v2", "x" * 9000)[:200]], ids=len)
async def test_one_that_drips_is_closed_even_after_a_response(site, before):
    async with connected(site.port, before) as (reader, writer):
        if before:
            await reader.readuntil(b"}")
        writer.write(b"GET /")
        closed = asyncio.create_task(reader.read())
        while not closed.done():
            writer.write(b"a")
            await asyncio.wait([closed], timeout=0.05)
        closed.exception()


@pytest.mark.parametrize("path", ["/graphql", "/v1/completions"])
async def test_a_body_that_stalls_is_refused(site, path):
    async with connected(site.port, post(path, {"query": "{ a }"})[:-3]) as (reader, _):
        assert b"400" in await reader.readuntil(b"No more of the request's body")
    assert site.gateway.shares.operations == 0


async def test_a_slow_answer_and_an_idle_socket_outlast_every_timeout(site):
    async with site.socket() as idle:
        asking = asyncio.create_task(site.post('{ completion(input: {prompt: "a"}) { status } }'))
        generation = await site.gateway.next_running()
        await asyncio.sleep(2.5)
        write(generation, "a", end=True)
        assert (await asking).json()["data"]["completion"]["status"] == "DONE"
        await idle.send('{"type": "ping"}')
        assert "pong" in await idle.recv()


async def test_the_generations_of_clients_that_vanish_are_cancelled(site):
    selection = '{ completion(input: {prompt: "a"}) { status } }'
    requests = [
        post("/graphql", {"query": selection}),
        post("/graphql", {"query": f"subscription {selection}"}, "text/event-stream"),
        post("/v1/completions", {"prompt": "a"}),
    ]
    async with contextlib.AsyncExitStack() as stack:
        ends = [await stack.enter_async_context(connected(site.port, each)) for each in requests]
        await until(lambda: len(site.gateway.running) == 3)
        for _, writer in ends:
            vanish(writer)
        await until(lambda: not site.gateway.running)


async def test_a_client_that_never_reads_is_dropped(site):
    request = post("/v1/completions", {"prompt": "a", "stream": True})
    async with connected(site.port, request):
        write(await site.gateway.next_running(), *["a" * 100_000] * 200)
        await until(lambda: not site.gateway.running)


async def test_strangers_give_way_when_they_hold_too_much_and_callers_do_not(monkeypatch):
    monkeypatch.setattr(connections, "WAITING_BYTES", 100_000)
    half = b"GET / HTTP/1.1\r\nX: " + b"a" * 60_000
    async with scripted_site() as site, site.socket() as known, site.socket(init=False) as unknown:
        async with connected(site.port, half) as (first, _):
            await asyncio.sleep(0.05)
            async with connected(site.port, half), asyncio.timeout(5):
                assert await first.read() == b""
                await unknown.wait_closed()
        await known.send('{"type": "ping"}')
        assert "pong" in await known.recv()


async def test_a_silent_grpc_connection_is_closed_and_a_quiet_channel_still_works(monkeypatch):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 1)
    server = grpc_server(ScriptedGateway())
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    options = [("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        before = await check(b"")
        async with connected(port) as (reader, _):
            await reader.read()
        assert await check(b"") == before
    await server.stop(None)
    await asyncio.sleep(0.1)  # gRPC tells the loop of its calls' ends even now
