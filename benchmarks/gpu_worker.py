"""The real handler, driven as TorchServe and a gateway would drive it, but in this process."""

import itertools
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from torchberry.api import archive, exchange
from torchberry.api.errors import Failure, RequestError
from torchberry.api.events import Ended, Sampled, Token
from torchberry.api.exchange import Ack, Call, Reply, Submit
from torchberry.api.requests import Request
from torchberry.handlers.handler import Handler

CALL_SECONDS = 0.04
"""A gateway's pace, while it awaits no first token."""


@dataclass
class Stream:
    tokens: list[Token] = field(default_factory=list)
    received: int = 0
    first_at: float = 0.0
    last_at: float = 0.0


class HandlerDriver:
    def __init__(self, folder: Path, gpu: int | None, **settings: Any) -> None:
        self._context = SimpleNamespace(
            model_yaml_config={archive.SECTION: settings},
            system_properties={"model_dir": str(folder), "gpu_id": gpu},
        )
        self._handler = Handler()
        self._handler.initialize(self._context)
        self._numbers = itertools.count()
        self.facts = self._call([], []).model

    def generate(self, requests: list[Request], call_seconds: float = CALL_SECONDS) -> list[Stream]:
        """All at once. Each has one choice."""
        streams = {next(self._numbers): Stream() for _ in requests}
        encoded = (msgspec.Raw(exchange.encode(request)) for request in requests)
        new = [Submit(id, 0, request, []) for id, request in zip(streams, encoded, strict=True)]
        unfinished = dict(streams)
        while unfinished:
            began = time.perf_counter()
            reply = self._call(new, [Ack(id, 0, None, s.received) for id, s in unfinished.items()])
            new, now = [], time.perf_counter()
            if reply.declined:
                raise RuntimeError("the worker has no room for so many requests")
            for news in reply.news:
                stream = streams[news.id]
                stream.received += len(news.events)
                for event in map(exchange.decode_event, news.events):
                    if isinstance(event, Sampled):
                        stream.tokens.append(event.token)
                        stream.first_at, stream.last_at = stream.first_at or now, now
                    elif isinstance(event, Ended):
                        del unfinished[news.id]
                    elif isinstance(event, Failure):
                        raise RequestError(event)
            if unfinished and all(stream.tokens for stream in unfinished.values()):
                time.sleep(max(0, began + call_seconds - time.perf_counter()))
        return list(streams.values())

    def _call(self, new: list[Submit], wanted: list[Ack]) -> Reply:
        call = Call("gateway", next(self._numbers), new, wanted, exchange.VERSION)
        (reply,) = self._handler.handle(
            [{exchange.INPUT_KEY: exchange.encode(call)}], self._context
        )
        return exchange.decode_reply(reply)
