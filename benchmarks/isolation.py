"""What one caller, inside every stated limit, does to the others.

Beside each of the loads in `isolation_loads.py`, a second caller asks for one token again and
again, and a third reads a stream. Each allowance gets a server of its own: a small one refuses most
of the loads at the door, and a vast one leaves them to the fair shares.
"""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import re
import secrets
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import httpx
import jwt
import psutil
import typer

from benchmarks.isolation_loads import LOADS, run_load
from benchmarks.ours import SUBSCRIPTION
from benchmarks.processes import peak_bytes, start_server

MAX_SLOWDOWN, MAX_GROWTH_MB, MAX_GAP_SECONDS = 30, 300, 0.5
SECRET = secrets.token_hex(32)


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    allowances: str = "20000,1000000000",
    seconds: float = 4,
    only: str = "",
    threads: int | None = None,
) -> None:
    """`only` is a regular expression for the loads' names. It fails if a bound is passed."""
    names, held = [name for name in LOADS if re.search(only, name)], True
    for allowance in allowances.split(","):
        with tempfile.TemporaryDirectory() as state:
            command = [sys.executable, "-m", "torchberry", "serve", model, "--port", "0"]
            command += ["--state-dir", state, "--kv-tokens", "16384"]
            command += ["--tokens-per-minute", allowance]
            command += ["--threads", str(threads)] if threads else []
            environment = os.environ | {"TORCHBERRY_JWT_SECRET": SECRET}
            with start_server(*command, env=environment) as server:
                print(f"\nWith --tokens-per-minute {allowance}:")
                held &= asyncio.run(_measure(server.url, server.root, names, seconds))
    bounds = f"{MAX_SLOWDOWN} times, {MAX_GROWTH_MB} MB and {MAX_GAP_SECONDS} s"
    print(f"\nThe bounds of {bounds} {'all held' if held else 'did not all hold'}.")
    raise typer.Exit(not held)


async def _measure(url: str, gateway: psutil.Process, names: list[str], seconds: float) -> bool:
    loop, held = asyncio.get_running_loop(), True
    # The load has a process of its own, so that its client's work delays no reading of the clock.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        await loop.run_in_executor(pool, run_load, names[0], url, {}, 0)
        async with httpx.AsyncClient(timeout=120, trust_env=False) as http:
            idle = median([await _first_token(http, url) for _ in range(15)])
            usual_bytes = gateway.memory_info().rss
            print(f"Alone, a first token takes {1000 * idle:.0f} ms.\n")
            print("| One caller | Its outcomes | Its tokens ", end="")
            print("| Slowest first token, times idle | Gateway's growth, MB | Longest stop, s |")
            print("|---|---|---|---|---|---|")
            for name in names:
                Path(f"/proc/{gateway.pid}/clear_refs").write_text("5")  # forgets the peak
                arrivals: list[float] = []
                reading = asyncio.create_task(_read_stream(http, url, arrivals))
                while not (arrivals or reading.done()):
                    await asyncio.sleep(0.01)
                load = loop.run_in_executor(pool, run_load, name, url, _new_caller(), seconds)
                slowest = 0.0
                while not load.done():
                    slowest = max(slowest, await _first_token(http, url))
                    await asyncio.sleep(0.1)
                gap = max(b - a for a, b in itertools.pairwise([*arrivals, time.perf_counter()]))
                reading.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await reading
                growth, (outcomes, tokens) = (peak_bytes(gateway) - usual_bytes) / 1e6, await load
                told = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
                figures = f"{slowest / idle:.1f} | {growth:.0f} | {gap:.2f}"
                print(f"| {name} | {told or 'none yet'} | {tokens:,} | {figures} |", flush=True)
                held &= slowest <= MAX_SLOWDOWN * idle and growth < MAX_GROWTH_MB
                held &= gap < MAX_GAP_SECONDS
    return held


def _new_caller() -> dict[str, str]:
    token = jwt.encode({"sub": secrets.token_hex(8), "exp": int(time.time()) + 600}, SECRET)
    return {"Authorization": f"Bearer {token}"}


async def _first_token(http: httpx.AsyncClient, url: str) -> float:
    query = '{ completion(input: {prompt: "Hello", maxTokens: 1}) { status } }'
    headers, began = _new_caller(), time.perf_counter()
    result = (await http.post(url, json={"query": query}, headers=headers)).json()
    if "errors" in result:
        raise RuntimeError(result)
    return time.perf_counter() - began


async def _read_stream(http: httpx.AsyncClient, url: str, arrivals: list[float]) -> None:
    input = {"prompt": "Once upon a time", "minTokens": 2000, "maxTokens": 2000}
    body = {"query": SUBSCRIPTION % "status", "variables": {"input": input}}
    while True:
        headers = _new_caller() | {"Accept": "text/event-stream"}
        async with http.stream("POST", url, json=body, headers=headers) as response:
            async for line in response.raise_for_status().aiter_lines():
                if line.startswith("data: {") and "errors" in json.loads(line[6:]):
                    raise RuntimeError(line)
                if "RUNNING" in line:
                    arrivals.append(time.perf_counter())


if __name__ == "__main__":
    typer.run(main)
