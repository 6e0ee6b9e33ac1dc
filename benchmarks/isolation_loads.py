"""The loads that one caller puts on the server in `isolation.py`."""

import asyncio
import contextlib
import json
import re
import resource
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import httpx

PAUSE_SECONDS = 0.05
"""After each answer. It pays no heed to `Retry-After`."""
MEGABYTE = "Many hands make light work of it, or so they say. " * 20_000
Body = Callable[[], bytes]


@dataclass
class Caller:
    url: str
    http: httpx.AsyncClient
    outcomes: Counter[str] = field(default_factory=Counter)
    tokens: int = 0
    """As its answers' `usage` gives them."""

    async def ask(self, body: Body) -> None:
        end = b""
        async with self.http.stream("POST", self.url, content=body()) as response:
            async for piece in response.aiter_raw():
                end = (end + piece)[-1000:]
        code = re.search(rb'"code":"(\w+)"', end)
        self.outcomes[code[1].decode() if code else "OK"] += 1
        self.tokens += sum(map(int, re.findall(rb'"used":(\d+)', end)))
        await asyncio.sleep(PAUSE_SECONDS)

    async def never_read(self, body: Body) -> None:
        headers = {"Accept": "text/event-stream"}
        async with self.http.stream("POST", self.url, content=body(), headers=headers) as response:
            self.outcomes[f"with status {response.status_code}"] += 1
            await asyncio.Event().wait()

    async def say_nothing(self) -> None:
        address = httpx.URL(self.url)
        reader, writer = await asyncio.open_connection(address.host, address.port)
        with contextlib.closing(writer):
            self.outcomes["opened"] += 1
            await reader.read()


@dataclass(frozen=True)
class Load:
    at_once: int
    act: Callable[[Caller], Awaitable[None]]
    """Each does it again and again."""
    awaits_an_answer: bool = False
    """Its harm comes with the first answer, so it lasts until then."""


def _operation(kind: str, name: str, input: dict[str, Any], selection: str) -> bytes:
    declared = f"$input: {name[0].upper()}{name[1:]}Input!"
    query = f"{kind} ({declared}) {{ {name}(input: $input) {{ {selection} }} }}"
    return json.dumps({"query": query, "variables": {"input": input}}).encode()


def _count(selection: str, kind: str = "query") -> Body:
    body = _operation(kind, "tokenCount", {"prompts": [MEGABYTE]}, selection)
    return lambda: body


def _completion(text: str = "", selection: str = "", **input: Any) -> Body:
    """No two prompts begin alike, so none is in the prefix cache."""
    selection += " usage { used: totalTokens }"
    return lambda: _operation(
        "query", "completion", {"prompt": secrets.token_hex(4) + text, **input}, selection
    )


def _new_schema() -> bytes:
    properties = {secrets.token_hex(8): {"type": "string", "maxLength": 50} for _ in range(1000)}
    schema = {"type": "object", "properties": properties}
    return _completion(maxTokens=1, responseFormat={"jsonSchema": schema})()


def _asking(at_once: int, body: Body, awaits: bool = False) -> Load:
    return Load(at_once, lambda caller: caller.ask(body), awaits)


def _exactly(length: int) -> dict[str, Any]:
    return {"minTokens": length, "maxTokens": length}


TOKENS = "tokensInfo { tokens { tokenId text bytes } }"
ALIASES = " ".join(f"a{number}: logits" for number in range(10))
UNREAD_COUNT = _count(TOKENS, "subscription")
LOADS = {
    "64 token counts of 1 MB": _asking(64, _count("totalTokens")),
    "8 large new schemas": _asking(8, _new_schema),
    "8 over-long prompts": _asking(8, _completion(MEGABYTE[:60_000], maxTokens=1)),
    "3 prompts of 6,000 tokens": _asking(3, _completion(" word" * 6000, maxTokens=1)),
    "8 requests with `n: 128`": _asking(8, _completion(n=128, **_exactly(16))),
    "`n: 128` with long outputs": _asking(8, _completion(n=128, **_exactly(2000))),
    "64 requests with `n: 32`": _asking(64, _completion(n=32, **_exactly(16))),
    "341 tokens' `logits` under 10 aliases": _asking(
        1,
        _completion("", f"choices {{ tokens {{ {ALIASES} }} }}", logits=True, **_exactly(341)),
        awaits=True,
    ),
    "A 1 MB token count with its tokens": _asking(1, _count(TOKENS), awaits=True),
    "64 such subscriptions, never read": Load(64, lambda caller: caller.never_read(UNREAD_COUNT)),
    "2,000 silent connections": Load(2000, Caller.say_nothing, awaits_an_answer=True),
}


def run_load(
    name: str, url: str, credentials: dict[str, str], seconds: float
) -> tuple[Counter[str], int]:
    """Returns its outcomes, and the tokens that it got."""
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    return asyncio.run(_run(LOADS[name], url, credentials, seconds)) if seconds else (Counter(), 0)


async def _run(
    load: Load, url: str, credentials: dict[str, str], seconds: float
) -> tuple[Counter[str], int]:
    async def repeat() -> None:
        while True:
            await load.act(caller)

    headers = credentials | {"Content-Type": "application/json"}
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    async with httpx.AsyncClient(
        headers=headers, limits=limits, timeout=None, trust_env=False
    ) as http:
        caller = Caller(url, http)
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(repeat()) for _ in range(load.at_once)]
            await asyncio.sleep(0)  # starting thousands takes a while
            await asyncio.sleep(seconds)
            while load.awaits_an_answer and not caller.outcomes:
                await asyncio.sleep(PAUSE_SECONDS)
            for task in tasks:
                task.cancel()
    return caller.outcomes, caller.tokens
