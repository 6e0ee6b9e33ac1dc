"""Keeps out what a browser can be tricked into sending to a server on loopback."""

from collections.abc import Collection
from urllib.parse import urlsplit

from cross_web import HTTPException
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graphql_server.view import MOST_BODY_BYTES, refusal

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class Guard:
    """Refuses foreign Host headers (DNS rebinding), other origins, and oversized bodies."""

    def __init__(self, app: ASGIApp, host: str, allowed_origins: Collection[str]) -> None:
        self._app = app
        self._hosts = {host, *LOOPBACK_NAMES}
        self._origins = allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reason = self._why_refused(Headers(scope=scope))
        if reason is None:
            await self._app(scope, _limited(receive), send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})  # before accepting, this is a 403
        else:
            await refusal(*reason)(scope, receive, send)

    def _why_refused(self, headers: Headers) -> tuple[int, str] | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if _host_name(host) not in self._hosts:
            return 400, "The Host header does not name this server."
        if origin not in (None, f"http://{host}", *self._origins):
            return 403, "This origin is not allowed. Start the server with --allow-origin."
        return None


def _host_name(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def _limited(receive: Receive) -> Receive:
    size = 0

    async def limited() -> Message:
        nonlocal size
        message = await receive()
        size += len(message.get("body", b""))
        if size > MOST_BODY_BYTES:
            raise HTTPException(413, f"The request is over {MOST_BODY_BYTES >> 20} MiB.")
        return message

    return limited
