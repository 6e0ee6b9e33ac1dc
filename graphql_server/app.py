"""The ASGI application: `/graphql` and `/health`."""

from collections.abc import Sequence

from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import ASGIApp

from gateway.gateway import Gateway
from graphql_server.guard import Guard
from graphql_server.view import View


def create_app(
    gateway: Gateway,
    host: str | None,
    allowed_origins: Sequence[str],
    others: Sequence[BaseRoute] = (),
) -> ASGIApp:
    async def health(_request: Request) -> JSONResponse:
        ready = (await gateway.health()).ready
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    view = View(gateway, allowed_origins)
    routes = [Route("/graphql", view), WebSocketRoute("/graphql", view), Route("/health", health)]
    app = CORSMiddleware(
        Starlette(routes=[*routes, *others]),
        allow_origins=allowed_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
    )
    return Guard(app, host, allowed_origins)
