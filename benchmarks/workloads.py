"""The workloads, and how one round of them is timed against any server."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from statistics import median
from typing import Protocol

# Ordinary tokens in every model measured: control tokens lie below and above.
TOKEN_IDS = range(1000, 30000)
WARMING_REQUESTS = 300


class Server(Protocol):
    @property
    def name(self) -> str: ...

    def stream(self, prompt: list[int], output_tokens: int) -> AsyncIterator[int]:
        """Greedy, with the end token held off. Yields how many tokens each message brings."""


@dataclass(frozen=True)
class Workload:
    clients: int
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0
    """A prefix in common, which is sent once beforehand."""
    mixed: bool = False
    """Each prompt and output is from a quarter of its length to the whole."""


WORKLOADS = {
    "SOLO": Workload(clients=1, prompt_tokens=32, output_tokens=128),
    "CROWD": Workload(clients=16, prompt_tokens=64, output_tokens=64),
    "SHARED": Workload(clients=16, prompt_tokens=16, output_tokens=32, shared_tokens=768),
}


@dataclass(frozen=True)
class Round:
    tokens_per_second: float
    """Output tokens over wall time, the prompts' time included."""
    first_token_seconds: float
    """The median of the clients."""


async def run_round(server: Server, workload: Workload, seed: str) -> Round:
    """Each seed gives prompts that no cache has seen."""
    rng = random.Random(seed)

    def length(most: int) -> int:
        return rng.randint(most // 4, most) if workload.mixed else most

    shared = rng.choices(TOKEN_IDS, k=workload.shared_tokens)
    if shared:
        await _client(server, shared, 1)
    requests = [
        (
            shared + rng.choices(TOKEN_IDS, k=length(workload.prompt_tokens)),
            length(workload.output_tokens),
        )
        for _ in range(workload.clients)
    ]
    began = time.perf_counter()
    waits = await asyncio.gather(*(_client(server, *request) for request in requests))
    seconds = time.perf_counter() - began
    return Round(sum(tokens for _, tokens in requests) / seconds, median(waits))


async def warm_up(server: Server) -> None:
    """A JVM interprets its first few hundred calls, at some three times the cost."""
    for token in TOKEN_IDS[:WARMING_REQUESTS]:
        await _client(server, [token], 1)


async def _client(server: Server, prompt: list[int], output_tokens: int) -> float:
    began, first, received = time.perf_counter(), 0.0, 0
    async for count in server.stream(prompt, output_tokens):
        if count and not received:
            first = time.perf_counter() - began
        received += count
    if received != output_tokens:
        raise RuntimeError(f"{server.name} sent {received} tokens of {output_tokens}")
    return first
