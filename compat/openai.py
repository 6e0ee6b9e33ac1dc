"""`/v1/...`: one set of routes for Friendli's and OpenAI's clients."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route
from starlette.types import Receive, Scope, Send

from torchberry.api.errors import ErrorCode, RequestError, bad_input, error
from torchberry.api.requests import CountTokens, Detokenize
from torchberry.api.stubs import orca_pb2
from torchberry.compat.chat_request import ChatBody
from torchberry.compat.completion_request import CompletionBody
from torchberry.compat.controls import Body, Int
from torchberry.compat.reading import convert, fields_of, parse_json, parse_message
from torchberry.compat.refusals import TIMEOUT, Refusal, Spelling, refusal_of
from torchberry.compat.responses import (
    ChatWriter,
    CompletionWriter,
    Json,
    ResponseWriter,
    encode,
    event,
)
from torchberry.compat.token_stream import finish, tokens_of
from torchberry.gateway.asgi import body_type, while_connected
from torchberry.gateway.gateway import Gateway

T = TypeVar("T", bound=Body)
JSON, PROTOBUF = "application/json", "application/protobuf"
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
ERROR_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
STARTED = int(time.time())


class TokenizeBody(Body):
    prompt: str
    model: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: list[Int]
    model: str | None = None


def openai_routes(gateway: Gateway) -> list[BaseRoute]:
    return [
        Route("/v1/completions", _Endpoint(gateway, "POST", _completions)),
        Route("/v1/chat/completions", _Endpoint(gateway, "POST", _chat)),
        Route("/v1/tokenize", _Endpoint(gateway, "POST", _tokenize)),
        Route("/v1/detokenize", _Endpoint(gateway, "POST", _detokenize)),
        Route("/v1/models", _Endpoint(gateway, "GET", _models)),
        Route("/v1/models/{model:path}", _Endpoint(gateway, "GET", _model)),
        Route("/v1/{other:path}", _unknown, methods=["GET", "POST", "DELETE"]),
    ]


class _Call:
    """One request, and as much of its answer as has gone out."""

    def __init__(self, gateway: Gateway, request: Request, send: Send) -> None:
        self.gateway = gateway
        self.request = request
        self.caller = ""
        self.spelling: Spelling = {}
        self._send = send
        self._streaming = False

    async def read(self, kind: type[T], message: Any = None) -> T:
        # No HTML form can send either type, and a script must first pass CORS.
        given = body_type(self.request)
        if given == PROTOBUF and message:
            return convert(fields_of(parse_message(message, await self.request.body())), kind)
        if given != JSON:
            raise bad_input(None, f"The Content-Type must be {JSON}.")
        return convert(parse_json(await self.request.body()), kind)

    async def stream(self, data: bytes) -> None:
        """The headers wait for the first event, so that a refusal has its own status."""
        if not self._streaming:
            self._streaming = True
            start = {"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS}
            await self._send(start)
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self, data: bytes, status: int = 200, **headers: str) -> None:
        if self._streaming:
            return await self._send({"type": "http.response.body", "body": data})
        response = Response(data, status, headers, JSON)
        return await response(self.request.scope, self.request.receive, self._send)

    async def refuse(self, refusal: Refusal) -> None:
        status, headers = refusal.http_status, {}
        if refusal.retry_after_seconds is not None:
            headers["retry-after"] = str(refusal.retry_after_seconds)
        if refusal.code == TIMEOUT:
            headers["x-should-retry"] = "false"  # OpenAI's client sends it thrice on a 429
        if status == 401:
            headers["www-authenticate"] = "Bearer"
        body = _error(status, refusal.message, refusal.code, refusal.field)
        await self.end(event(body) if self._streaming else encode(body), status, **headers)


class _Endpoint:
    def __init__(
        self, gateway: Gateway, method: str, answer: Callable[[_Call], Awaitable[bytes]]
    ) -> None:
        """`answer` gives the body, or what is left of a stream."""
        self._gateway, self._method, self._answer = gateway, method, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = _Call(self._gateway, Request(scope, receive), send)
        if scope["method"] != self._method:
            body = _error(405, f"This route takes {self._method}.", "method_not_allowed")
            return await call.end(encode(body), 405, allow=self._method)
        try:
            authorization = call.request.headers.get("authorization")
            call.caller = await self._gateway.authenticate(authorization)
            await call.request.body()
            last = await while_connected(receive, self._answer(call))
        except ClientDisconnect:
            return None
        except Exception as problem:
            if isinstance(problem, RequestError):
                self._gateway.note_refusal(problem, call.caller or None)
            return await call.refuse(refusal_of(problem, call.spelling))
        return await call.end(last)


async def _completions(call: _Call) -> bytes:
    body = await call.read(CompletionBody, orca_pb2.V1CompletionsRequest)
    return await _generate(call, body, CompletionWriter)


async def _chat(call: _Call) -> bytes:
    body = await call.read(ChatBody, orca_pb2.V1ChatCompletionsRequest)
    return await _generate(call, body, ChatWriter)


async def _generate(
    call: _Call, body: CompletionBody | ChatBody, kind: type[ResponseWriter]
) -> bytes:
    call.spelling = body.spelling
    async with call.gateway.generate(body.to_request(), call.caller) as generation:
        reply = kind(generation)
        if body.stream:
            async for streamed in tokens_of(generation):
                if events := b"".join(reply.events(streamed)):
                    await call.stream(events)
        else:
            await finish(generation)
    # With logits or many alternatives it takes seconds, in which other streams must flow.
    if body.stream:
        return await asyncio.to_thread(reply.closing, body.streams_usage)
    return await asyncio.to_thread(reply.whole)


async def _tokenize(call: _Call) -> bytes:
    body = await call.read(TokenizeBody)
    call.spelling = {"prompts": "prompt"}
    request = CountTokens(**body.given("model", "add_special_tokens"), prompts=[body.prompt])
    [prompt] = [each async for each in call.gateway.count_tokens(request, call.caller)]
    return encode({"tokens": [token.id for token in prompt.tokens]})


async def _detokenize(call: _Call) -> bytes:
    body = await call.read(DetokenizeBody)
    call.spelling = {"token_ids": "tokens"}
    request = Detokenize(model=body.model, token_ids=body.tokens)
    return encode({"text": await call.gateway.detokenize(request, call.caller)})


async def _models(call: _Call) -> bytes:
    return encode({"object": "list", "data": await _listed(call.gateway)})


async def _model(call: _Call) -> bytes:
    name = call.request.path_params["model"].rpartition("/")[2]
    for model in await _listed(call.gateway):
        if model["id"] == name:
            return encode(model)
    raise error(ErrorCode.MODEL_NOT_FOUND, "That model is not served.", "model")


async def _listed(gateway: Gateway) -> list[Json]:
    """The default model comes first, since tools that are given no name take the first."""
    models = sorted(await gateway.models(), key=lambda model: not model.is_default)
    names = [model.name for model in models]
    versions = [f"{each.name}@{each.version}" for each in models if names.count(each.name) > 1]
    return [
        {"id": id, "object": "model", "created": STARTED, "owned_by": "torchberry"}
        for id in dict.fromkeys(names + versions)
    ]


async def _unknown(_request: Request) -> Response:
    message = "There is no such route. OpenAI's base URL ends in /v1, and Friendli's does not."
    return Response(encode(_error(404, message, "unknown_url")), 404, media_type=JSON)


def _error(status: int, message: str, code: str, field: str | None = None) -> Json:
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}
