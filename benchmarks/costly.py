"""What the costliest requests that the limits allow do to a short one beside them."""

import asyncio
import time
from statistics import median
from typing import Any

import typer

from benchmarks.ours import Torchberry, start_torchberry

COSTLY: dict[str, tuple[dict[str, Any], str]] = {
    "128 choices of 64 tokens": ({"n": 128, "minTokens": 64, "maxTokens": 64}, "delta"),
    "31 beams of 128 tokens": (
        {"beams": {"width": 31}, "minTokens": 128, "maxTokens": 128},
        "delta",
    ),
    "Logits, as many as are allowed": ({"logits": True, "minTokens": 341}, "tokens { logits }"),
    "A prompt that fills the context": ({"prompt": "word " * 8000, "maxTokens": 1}, "delta"),
}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with start_torchberry(model) as server:
        asyncio.run(_measure(server))


async def _measure(server: Torchberry) -> None:
    alone = median([await _short(server) for _ in range(5)])
    print("| Beside | Its seconds | Slowest short request, s | Times its time alone | Peak MB |")
    print("|---|---|---|---|---|")
    for name, (input, selection) in COSTLY.items():
        costly = asyncio.create_task(
            _time(server, {"prompt": "Once upon a time"} | input, selection)
        )
        slowest = 0.0
        while not costly.done():
            slowest = max(slowest, await _short(server))
        peak = server.process.peak_bytes() / 1e6
        short = f"{slowest:.1f} | {slowest / alone:.0f}"
        print(f"| {name} | {costly.result():.0f} | {short} | {peak:,.0f} |")


async def _short(server: Torchberry) -> float:
    return await _time(server, {"prompt": "Hello", "minTokens": 8, "maxTokens": 8}, "delta")


async def _time(server: Torchberry, input: dict[str, Any], selection: str) -> float:
    began = time.perf_counter()
    async for _ in server.chunks(input, selection):
        pass
    return time.perf_counter() - began


if __name__ == "__main__":
    typer.run(main)
