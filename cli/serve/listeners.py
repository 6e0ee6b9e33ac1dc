"""Opens the HTTP and gRPC ports onto one gateway."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import grpc
import uvicorn

from torchberry.api.limits import BODY_BYTES
from torchberry.cli.ports import bracketed, is_loopback, listen
from torchberry.cli.terminal import CommandError
from torchberry.compat.grpc_server import grpc_server
from torchberry.gateway.gateway import Gateway
from torchberry.graphql_server.operations import CurrentSchema
from torchberry.server.app import create_app

GRACE_SECONDS = 2
HEADER_BYTES = 128 << 10


@dataclass(frozen=True)
class Listeners:
    host: str
    http: socket.socket
    grpc_port: int | None
    """0 takes a free one, and None opens none."""
    allowed_origins: list[str]
    app_schema: CurrentSchema | None = None


@contextlib.asynccontextmanager
async def open_listeners(gateway: Gateway, listeners: Listeners) -> AsyncIterator[list[str]]:
    """Gives the lines that say where they are. Close the gateway before leaving the block."""
    own_name = listeners.host if is_loopback(listeners.host) else None
    server = _HttpServer(
        uvicorn.Config(
            create_app(gateway, own_name, listeners.allowed_origins, listeners.app_schema),
            # httptools drops the body of a request that offers `Upgrade: h2c`, as Java's do.
            http="h11",
            h11_max_incomplete_event_size=HEADER_BYTES,
            lifespan="off",
            log_level=logging.ERROR,
            access_log=False,  # a GET's address holds its query
            server_header=False,
            proxy_headers=False,
            ws_max_size=BODY_BYTES,
            ws_per_message_deflate=False,
            timeout_graceful_shutdown=GRACE_SECONDS,
            timeout_keep_alive=75,  # so that clients and proxies close an idle connection first
        )
    )
    rpcs = grpc_server(gateway)
    grpc_address = _bind(rpcs, listeners)
    await rpcs.start()
    serving = asyncio.create_task(server.serve([listeners.http]))
    try:
        http_address = _address(listeners.host, listeners.http.getsockname()[1])
        app = [f"App: http://{http_address}/app/graphql"] if listeners.app_schema else []
        yield [f"gRPC: {grpc_address}", *app, f"Ready: http://{http_address}/graphql"]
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


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command handles them
