"""The ASGI application: `/graphql`, `/health` and the playground, behind the guard."""

from collections.abc import Sequence
from http import HTTPStatus

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import ASGIApp

from torchberry.api.errors import ErrorCode, Failure, TooLarge
from torchberry.gateway.gateway import Gateway
from torchberry.gateway.resumable import ResumableGenerations
from torchberry.graphql_server.guard import Guard
from torchberry.graphql_server.operations import Context
from torchberry.graphql_server.over_http import OverHTTP, refusal
from torchberry.graphql_server.over_websocket import OverWebSocket
from torchberry.graphql_server.pages import playground_routes


def create_app(
    gateway: Gateway,
    host: str | None,
    allowed_origins: Sequence[str],
    others: Sequence[BaseRoute] = (),
) -> ASGIApp:
    async def health(_request: Request) -> JSONResponse:
        ready = (await gateway.health()).ready
        return JSONResponse({"ready": ready}, 200 if ready else 503)

    context = Context(gateway, ResumableGenerations(gateway))
    routes = [
        Route("/graphql", OverHTTP(context), methods=["GET", "POST"]),
        WebSocketRoute("/graphql", OverWebSocket(context)),
        Route("/health", health),
        *playground_routes(),
        *others,
    ]
    app = CORSMiddleware(
        Starlette(routes=routes, exception_handlers={HTTPException: _refuse, TooLarge: _refuse}),
        allow_origins=allowed_origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )
    return Guard(app, host, allowed_origins)


async def _refuse(_request: Request, problem: Exception) -> Response:
    if isinstance(problem, TooLarge):
        return refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, problem.failure)
    assert isinstance(problem, HTTPException)
    response = refusal(problem.status_code, Failure(ErrorCode.BAD_USER_INPUT, problem.detail))
    response.headers.update(problem.headers or {})
    return response
