"""GraphQL over HTTP and WebSocket: Strawberry's view, made safe for whatever a client sends."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

import msgspec
from cross_web import HTTPException
from graphql import GraphQLError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket
from strawberry.asgi import GraphQL
from strawberry.subscriptions import GRAPHQL_TRANSPORT_WS_PROTOCOL
from strawberry.subscriptions.protocols.graphql_transport_ws.handlers import (
    BaseGraphQLTransportWSHandler,
)

from api.errors import ErrorCode, TooLarge
from gateway.gateway import Gateway
from graphql_server.operations import Context
from graphql_server.schema import schema

MOST_JSON_VALUES = 300_000
MOST_OPERATIONS_PER_SOCKET = 100


class _Operation(msgspec.Struct):
    query: str
    variables: dict[str, Any] | None = None
    operationName: str | None = None


class _Message(msgspec.Struct):
    type: str
    id: str = ""
    payload: dict[str, Any] | None = None


def refusal(status: int, message: str) -> Response:
    errors = [{"message": message, "extensions": {"code": ErrorCode.BAD_USER_INPUT.value}}]
    return Response(json.dumps({"errors": errors}), status, media_type="application/json")


def _check_size(data: object) -> None:
    """Coercing a value costs microseconds, in which no other client is served."""
    values = [data]
    for value in values:
        if isinstance(value, list | dict):
            values.extend(value.values() if isinstance(value, dict) else value)
        if len(values) > MOST_JSON_VALUES:
            raise HTTPException(413, f"The request has over {MOST_JSON_VALUES:,} JSON values.")


class _SocketHandler(BaseGraphQLTransportWSHandler[Context, None]):
    async def handle_message(self, message: Any) -> None:
        try:
            kind = msgspec.convert(message, _Message).type
            if kind == "subscribe":
                msgspec.convert(message.get("payload"), _Operation)
                _check_size(message)
                if len(self.operations) >= MOST_OPERATIONS_PER_SOCKET:
                    text = f"A connection runs {MOST_OPERATIONS_PER_SOCKET} operations at most."
                    extensions = {"code": ErrorCode.OVERLOADED.value, "retryAfterSeconds": 1}
                    return await self._refuse(message, text, extensions)
        except (msgspec.ValidationError, UnicodeError):
            return await self.handle_invalid_message("Not a graphql-transport-ws message")
        except HTTPException as problem:
            code = {"code": ErrorCode.BAD_USER_INPUT.value}
            return await self._refuse(message, problem.reason, code)
        if message.get("payload") is None:
            message.pop("payload", None)
        return await super().handle_message(message)

    async def handle_invalid_message(self, error_message: str) -> None:
        # A close frame holds 123 bytes of reason.
        await super().handle_invalid_message(
            error_message.encode("ascii", "replace")[:120].decode()
        )

    @staticmethod
    def _get_pre_execution_close_reason(error: GraphQLError) -> None:
        """A syntax error fails its own operation. Strawberry would close the whole socket."""

    async def _refuse(self, message: Any, text: str, extensions: dict[str, Any]) -> None:
        payload: Any = [{"message": text, "extensions": extensions}]
        await self.send_message({"id": message.get("id"), "type": "error", "payload": payload})


class View(GraphQL[Context, None]):
    graphql_transport_ws_handler_class = _SocketHandler

    def __init__(self, gateway: Gateway, allowed_origins: Sequence[str]) -> None:
        super().__init__(
            schema,
            graphql_ide=None,
            subscription_protocols=[GRAPHQL_TRANSPORT_WS_PROTOCOL],
            allowed_origins=allowed_origins,
        )
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        try:
            response = await self.run(Request(scope, receive))
        except HTTPException as problem:
            response = refusal(problem.status_code, problem.reason)
        except TooLarge as problem:
            response = refusal(413, problem.failure.message)
        except ClientDisconnect:
            return None
        return await response(scope, receive, send)

    async def get_context(self, request: Request | WebSocket, response: Any) -> Context:
        return Context(
            self._gateway, request.scope.get("method"), request.headers.get("authorization")
        )

    def should_render_graphql_ide(self, request: Any) -> bool:
        return False

    def decode_json(self, data: str | bytes) -> object:
        try:
            return json.loads(data)
        except (ValueError, RecursionError):
            raise json.JSONDecodeError("Not JSON", "", 0) from None

    def parse_json(self, data: str | bytes) -> Any:
        parsed = super().parse_json(data)
        if not isinstance(parsed, dict):
            raise HTTPException(400, "The request must be a JSON object.")
        _check_size(parsed)
        return parsed

    async def execute_single(self, request: Request, **arguments: Any) -> Any:  # type: ignore[override]
        """Strawberry would run a query to its end after its client has left."""
        work = asyncio.ensure_future(super().execute_single(request, **arguments))
        leaving = asyncio.ensure_future(_disconnect(request))
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            return work.result()
        finally:
            work.cancel()
            leaving.cancel()


async def _disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
