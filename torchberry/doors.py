"""Serves every door onto one gateway."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass

import uvicorn
from starlette.routing import BaseRoute

from api.limits import BODY_BYTES
from gateway.gateway import Gateway
from graphql_server.app import create_app
from torchberry.ports import is_loopback


@dataclass(frozen=True)
class Doors:
    host: str
    listener: socket.socket
    grpc_port: int
    """0 takes a free one."""
    allowed_origins: list[str]


@contextlib.asynccontextmanager
async def open_doors(
    gateway: Gateway, doors: Doors, routes: Sequence[BaseRoute] = ()
) -> AsyncIterator[list[str]]:
    """Gives the lines that say where they are. Close the gateway before leaving the block."""
    own_name = doors.host if is_loopback(doors.host) else None
    server = _Server(
        uvicorn.Config(
            create_app(gateway, own_name, doors.allowed_origins, routes),
            lifespan="off",
            log_level=logging.ERROR,
            access_log=False,  # a GET's address holds its query
            server_header=False,
            proxy_headers=False,
            ws_max_size=BODY_BYTES,
            ws_per_message_deflate=False,
            timeout_graceful_shutdown=2,
        )
    )
    serving = asyncio.create_task(server.serve([doors.listener]))
    host = f"[{doors.host}]" if ":" in doors.host else doors.host
    try:
        yield [f"Ready: http://{host}:{doors.listener.getsockname()[1]}/graphql"]
    finally:
        server.should_exit = True
        await serving


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command handles them
