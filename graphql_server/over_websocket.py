"""GraphQL over a WebSocket, by the graphql-transport-ws protocol."""

import asyncio
import contextlib
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from torchberry.api.errors import ErrorCode, RequestError, error
from torchberry.graphql_server.errors import format_problem
from torchberry.graphql_server.execution import (
    Operation,
    decode_json,
    encode_json,
    prepare,
    read_operation,
)
from torchberry.graphql_server.operations import Context

PROTOCOL = "graphql-transport-ws"
INIT_SECONDS = 30.0
MAX_OPERATIONS = 100
ID_CHARACTERS = 256


class _Message(msgspec.Struct):
    type: str
    id: str = ""
    payload: dict[str, Any] | None = None


class _Close(Exception):
    def __init__(self, code: int, reason: str) -> None:
        self.code = code
        # A close frame holds 123 bytes of reason.
        self.reason = reason.encode("ascii", "replace")[:123].decode()


class OverWebSocket:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _Connection(WebSocket(scope, receive, send), self._context).serve()


class _Connection:
    def __init__(self, socket: WebSocket, context: Context) -> None:
        self._socket, self._context = socket, context
        self._authorization = socket.headers.get("authorization")
        self._acknowledged = False
        self._operations: dict[str, asyncio.Task[None]] = {}

    async def serve(self) -> None:
        speaks = PROTOCOL in self._socket.scope["subprotocols"]
        with contextlib.suppress(WebSocketDisconnect):
            await self._socket.accept(PROTOCOL if speaks else None)
            try:
                if not speaks:
                    raise _Close(4406, f"Subprotocol not acceptable. Use {PROTOCOL}.")
                await self._listen()
            except _Close as close:
                await self._socket.close(close.code, close.reason)

    async def _listen(self) -> None:
        try:
            async with asyncio.timeout(INIT_SECONDS):
                while not self._acknowledged:
                    await self._handle(await self._receive())
            while True:
                await self._handle(await self._receive())
        except TimeoutError:
            raise _Close(4408, "Connection initialisation timeout") from None
        finally:
            for task in self._operations.values():
                task.cancel()

    async def _receive(self) -> _Message:
        event = await self._socket.receive()
        if event["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        try:
            return msgspec.convert(decode_json(event.get("text") or ""), _Message)
        except (RequestError, msgspec.ValidationError, UnicodeError):
            raise _Close(4400, f"A message must be JSON text, as {PROTOCOL} has it.") from None

    async def _handle(self, message: _Message) -> None:
        match message.type:
            case "connection_init":
                await self._initialize(message.payload or {})
            case "subscribe":
                await self._subscribe(message)
            case "complete":
                if task := self._operations.pop(message.id, None):
                    task.cancel()
            case "ping":
                await self._send({"type": "pong"})
            case "pong":
                pass
            case _:
                raise _Close(4400, f"Unknown message type: {message.type}")

    async def _initialize(self, payload: dict[str, Any]) -> None:
        if self._acknowledged:
            raise _Close(4429, "Too many initialisation requests")
        self._authorization = _authorization_in(payload) or self._authorization
        try:
            await self._context.signed_in(self._authorization)
        except RequestError as problem:
            code, message = problem.failure.code, problem.failure.message
            # 1013 is "try again later".
            number = 4403 if code in (ErrorCode.UNAUTHENTICATED, ErrorCode.FORBIDDEN) else 1013
            raise _Close(number, f"{code.value}: {message}") from None
        self._acknowledged = True
        await self._send({"type": "connection_ack"})

    async def _subscribe(self, message: _Message) -> None:
        if not self._acknowledged:
            raise _Close(4401, "Unauthorized")
        if not 0 < len(message.id) <= ID_CHARACTERS:
            raise _Close(4400, f"An operation needs an id of 1 to {ID_CHARACTERS} characters.")
        if message.id in self._operations:
            raise _Close(4409, f"Subscriber for {message.id} already exists")
        try:
            operation = read_operation(message.payload)
        except RequestError as problem:
            raise _Close(4400, problem.failure.message) from None
        if len(self._operations) < MAX_OPERATIONS:
            self._operations[message.id] = asyncio.create_task(self._run(message.id, operation))
            return
        text = f"A connection runs {MAX_OPERATIONS} operations at most."
        errors = format_problem(error(ErrorCode.OVERLOADED, text, retry_after_seconds=1))
        await self._send({"id": message.id, "type": "error", "payload": errors})

    async def _run(self, id: str, operation: Operation) -> None:
        last: dict[str, Any] = {"id": id, "type": "complete"}
        with contextlib.suppress(WebSocketDisconnect):
            try:
                # Each operation signs in anew, since a token may expire while its socket lives.
                run = await prepare(operation, await self._context.signed_in(self._authorization))
            except Exception as problem:
                last |= {"type": "error", "payload": format_problem(problem)}
            else:
                async with contextlib.aclosing(run.results()) as results:
                    async for result in results:
                        await self._send({"id": id, "type": "next", "payload": result})
            # It counts until it is sent, so a client that never reads cannot pile up answers.
            await self._send(last)
            self._operations.pop(id, None)

    async def _send(self, message: dict[str, Any]) -> None:
        try:
            await self._socket.send_text(encode_json(message))
        except RuntimeError:  # the socket has been closed under this operation
            raise WebSocketDisconnect from None


def _authorization_in(payload: dict[str, Any]) -> str | None:
    headers = payload.get("headers")
    for fields in (payload, headers if isinstance(headers, dict) else {}):
        for name, value in fields.items():
            if name.lower() == "authorization" and isinstance(value, str) and value:
                return value
    return None
