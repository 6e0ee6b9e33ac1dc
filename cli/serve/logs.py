"""`/metrics`, and where the command's own logs go."""

import logging
import sys
from logging.handlers import RotatingFileHandler
from pathlib import Path

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from torchberry.api.errors import RequestError
from torchberry.gateway.auth import TOKEN_SUBJECT
from torchberry.gateway.gateway import Gateway
from torchberry.gateway.request_log import REQUEST_LOG

LOG_BYTES, OLD_LOGS = 10 << 20, 3


def metrics_route(gateway: Gateway) -> Route:
    async def metrics(request: Request) -> Response:
        try:
            caller = await gateway.authenticate(request.headers.get("authorization"))
        except RequestError as problem:
            return PlainTextResponse(f"{problem}\n", 401, {"WWW-Authenticate": "Bearer"})
        if caller.startswith(TOKEN_SUBJECT):  # any visitor may hold one
            return PlainTextResponse("Metrics need an API key.\n", 403)
        return Response(await gateway.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return Route("/metrics", metrics)


def open_logs(folder: Path, requests_to_stdout: bool) -> None:
    events = _rotating(folder / "torchberry.log")
    events.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("torchberry").handlers = [events, logging.StreamHandler()]
    logging.getLogger("torchberry").propagate = REQUEST_LOG.propagate = False
    REQUEST_LOG.setLevel(logging.INFO)
    if requests_to_stdout:
        REQUEST_LOG.handlers = [logging.StreamHandler(sys.stdout)]
    else:
        REQUEST_LOG.handlers = [_rotating(folder / "requests.log")]


def _rotating(file: Path) -> logging.Handler:
    return RotatingFileHandler(file, maxBytes=LOG_BYTES, backupCount=OLD_LOGS, encoding="utf-8")
