"""A picture's first turn against a later one, and what its encoding does to another stream."""

import asyncio
import base64
import io
import time
from itertools import pairwise
from typing import Any

import httpx
import typer
from PIL import Image, ImageDraw

from benchmarks.ours import Torchberry, start_torchberry

CHAT = "query ($input: ChatInput!) { chat(input: $input) { usage { promptTokens } } }"
IDLE_SECONDS = 3


def main(
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct", width: int = 4032, height: int = 3024
) -> None:
    photo, file = Image.new("RGB", (width, height), "white"), io.BytesIO()
    ImageDraw.Draw(photo).circle((width / 2, height / 2), min(width, height) / 3, "red")
    photo.save(file, "JPEG")
    with start_torchberry(model) as server:
        asyncio.run(_measure(server, base64.b64encode(file.getvalue()).decode()))


async def _measure(server: Torchberry, picture: str) -> None:
    arrivals: list[tuple[float, int]] = []

    async def read() -> None:
        while True:
            async for count in server.stream([1, 2, 3], 512):
                arrivals.append((time.perf_counter(), count))

    async def beside(work: Any) -> tuple[float, float, float]:
        """Its seconds, and meanwhile the stream's tokens a second and longest wait."""
        arrivals.clear()
        began = time.perf_counter()
        await work
        times = [began, *(at for at, _ in arrivals), time.perf_counter()]
        took = times[-1] - began
        return took, sum(n for _, n in arrivals) / took, max(b - a for a, b in pairwise(times))

    reading = asyncio.create_task(read())
    await asyncio.sleep(1)
    rows = {"Nothing": await beside(asyncio.sleep(IDLE_SECONDS))}
    turns = [{"role": "USER", "parts": [{"image": picture}, {"text": "What is this?"}]}]
    rows["A new picture"] = await beside(_first_token(server, turns))
    turns += [{"role": "ASSISTANT", "content": "A circle."}, {"role": "USER", "content": "Colour?"}]
    rows["Its next turn"] = await beside(_first_token(server, turns))
    reading.cancel()
    print("| Beside a stream | Seconds | The stream's speed, of its usual | Its longest wait, s |")
    print("|---|---|---|---|")
    for name, (took, speed, wait) in rows.items():
        print(f"| {name} | {took:.2f} | {speed / rows['Nothing'][1]:.0%} | {wait:.2f} |")


async def _first_token(server: Torchberry, turns: list[Any]) -> None:
    body = {"query": CHAT, "variables": {"input": {"messages": turns, "maxTokens": 1}}}
    async with httpx.AsyncClient(timeout=None, trust_env=False) as client:
        if errors := (await client.post(server.process.url, json=body)).json().get("errors"):
            raise RuntimeError(errors)


if __name__ == "__main__":
    typer.run(main)
