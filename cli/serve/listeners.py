"""Opens the HTTP and gRPC ports onto one gateway."""

import asyncio
import contextlib
import socket
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass

import grpc

from torchberry.cli.ports import bracketed, is_loopback, listen
from torchberry.cli.serve.connections import GRACE_SECONDS, HttpServer
from torchberry.cli.terminal import CommandError
from torchberry.compat.grpc_server import grpc_server
from torchberry.gateway.gateway import Gateway
from torchberry.graphql_server.operations import CurrentSchema
from torchberry.server.app import create_app

POLL_SECONDS = 0.05
SWITCH_SECONDS = 0.001
"""After each system call, the event loop waits so long for the GIL of a busy thread."""


@dataclass(frozen=True)
class Listeners:
    host: str
    http: socket.socket
    grpc_port: int | None
    """0 takes a free one, and None opens none."""
    allowed_origins: list[str]
    app_schema: CurrentSchema | None = None


@dataclass(frozen=True)
class OpenListeners:
    lines: list[str]
    """They say where it listens."""
    drain: Callable[[], Coroutine[None, None, None]]
    """Refuses new requests, and returns when clients have the answers to the others."""


@contextlib.asynccontextmanager
async def open_listeners(gateway: Gateway, listeners: Listeners) -> AsyncIterator[OpenListeners]:
    """Close the gateway before leaving the block."""

    async def drain() -> None:
        await gateway.drain()
        while gateway.shares.operations or server.has_unsent_output:
            await asyncio.sleep(POLL_SECONDS)

    sys.setswitchinterval(SWITCH_SECONDS)
    own_name = listeners.host if is_loopback(listeners.host) else None
    server = HttpServer(
        create_app(gateway, own_name, listeners.allowed_origins, listeners.app_schema)
    )
    rpcs = grpc_server(gateway)
    grpc_address = _bind(rpcs, listeners)
    await rpcs.start()
    serving = asyncio.create_task(server.serve_on(listeners.http))
    try:
        http_address = _address(listeners.host, listeners.http.getsockname()[1])
        app = [f"App: http://{http_address}/app/graphql"] if listeners.app_schema else []
        lines = [f"gRPC: {grpc_address}", *app, f"Ready: http://{http_address}/graphql"]
        yield OpenListeners(lines, drain)
    finally:
        server.should_exit = True
        await asyncio.gather(serving, rpcs.stop(GRACE_SECONDS))


def _bind(rpcs: grpc.aio.Server, listeners: Listeners) -> str:
    """Says where it listens."""
    if listeners.grpc_port is None:
        return "off. Beyond loopback it opens only with --grpc-port, as it has no TLS."
    # gRPC takes no socket, and fails with a log line of its own and no reason.
    listen(listeners.host, listeners.grpc_port, "--grpc-port").close()
    try:
        port = rpcs.add_insecure_port(
            _address(listeners.http.getsockname()[0], listeners.grpc_port)
        )
    except RuntimeError:
        raise CommandError(f"Cannot listen on port {listeners.grpc_port} for gRPC.") from None
    return _address(listeners.host, port)


def _address(host: str, port: int) -> str:
    return f"{bracketed(host)}:{port}"
