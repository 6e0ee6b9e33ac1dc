"""Sends 10,000 mixed requests to a tiny random model, and then far more at once than fit.

It fails if a request hangs or has the wrong outcome, the engine does not end empty, or a process
grows by more than a tenth after the warm-up.

The gateway keeps each keyed result for five minutes, so its size depends on the rate of requests.
They therefore come in bursts at a fixed pace, and the warm-up lasts those five minutes.
"""

import argparse
import asyncio
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families
from websockets.asyncio.client import ClientConnection

from benchmarks.processes import start_server
from benchmarks.soak_clients import KEY, MixedClients
from torchberry.cli.ports import free_ports
from torchberry.gateway.resumable import RETENTION_SECONDS

RUNNING, QUEUED = 32, 32
CLIENTS = 24
BURST, BURST_SECONDS = 200, 5
WARM_UP = BURST * round(RETENTION_SECONDS / BURST_SECONDS)
HANG_SECONDS = 60
MAX_GROWTH = 0.1
SOCKET_OPERATIONS = 100
TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
FLOOD_TOKENS = 2000
"""So that the first cannot finish, and make room, while the others are still arriving."""
SAVE_MODEL = """import sys
from tests.rigs.models import save_tiny_model
save_tiny_model(sys.argv[1], max_position_embeddings=2048)"""


async def send(clients: MixedClients, count: int) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    due = time.monotonic()
    for sent in range(0, count, BURST):
        outcomes += await send_burst(clients, min(BURST, count - sent))
        due += BURST_SECONDS
        await asyncio.sleep(due - time.monotonic())
    return outcomes


async def send_burst(clients: MixedClients, count: int) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    numbers = iter(range(count))

    async def client() -> None:
        for _ in numbers:
            kind, request = clients.pick()
            try:
                await asyncio.wait_for(request(), HANG_SECONDS)
            except Exception as problem:
                print(f"{request.__name__}: {problem!r}")
                kind = "hung" if isinstance(problem, TimeoutError) else "wrong"
            outcomes[kind] += 1

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return outcomes


async def ends_empty(clients: MixedClients) -> bool:
    """Sooner than a worker would drop the work of a silent gateway."""
    names = "torchberry_running", "torchberry_queued", "torchberry_kv_used_tokens"
    for _ in range(30):
        families = text_string_to_metric_families((await clients.http.get("/metrics")).text)
        values = {sample.name: sample.value for family in families for sample in family.samples}
        if values["torchberry_model_ready"] and not any(values[name] for name in names):
            return True
        await asyncio.sleep(0.1)
    return False


async def flood(clients: MixedClients, count: int) -> dict[str, list[float]]:
    """For each outcome, the seconds after which requests had it."""
    times: dict[str, list[float]] = {}
    input = {"prompt": "a", "minTokens": FLOOD_TOKENS, "maxTokens": FLOOD_TOKENS}

    async def fill(socket: ClientConnection, size: int) -> None:
        for id in range(size):
            await clients.subscribe(socket, str(id), input)
        while size:
            message = json.loads(await socket.recv())
            payload = message.get("payload")
            errors = payload if isinstance(payload, list) else (payload or {}).get("errors")
            if errors or message["type"] == "complete":
                # An error inside a result is followed by a `complete` of its own.
                outcome = errors[0]["extensions"]["code"] if errors else "finished"
                if (socket, message["id"]) not in ended:
                    ended.add((socket, message["id"]))
                    times.setdefault(outcome, []).append(time.monotonic() - began)
                    size -= 1

    ended: set[tuple[ClientConnection, str]] = set()
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(HANG_SECONDS):
        sizes = [min(SOCKET_OPERATIONS, count - at) for at in range(0, count, SOCKET_OPERATIONS)]
        sockets = [await stack.enter_async_context(clients.open_socket()) for _ in sizes]
        began = time.monotonic()
        await asyncio.gather(*map(fill, sockets, sizes))
    return times


def resident_bytes() -> dict[tuple[str, int], int]:
    """By role and process id."""
    [command] = psutil.Process().children()
    [jvm] = [child for child in command.children() if child.name() == "java"]
    roles = {"gateway": command, "JVM": jvm, "worker": jvm.children()[0]}
    return {(role, each.pid): each.memory_info().rss for role, each in roles.items()}


async def soak(url: str, grpc_address: str, count: int, warm_up: int) -> bool:
    async with contextlib.aclosing(MixedClients(url, grpc_address, seed=0)) as clients:
        warming = await send(clients, warm_up)
        before, began = resident_bytes(), time.monotonic()
        outcomes = await send(clients, count)
        print(f"{count:,} requests in {time.monotonic() - began:.0f} s: {dict(outcomes)}")
        after = resident_bytes()
        passed = {
            "None hung or was wrong": not {"hung", "wrong"} & {*warming, *outcomes},
            "The engine ended empty": await ends_empty(clients),
            "No process was replaced": before.keys() == after.keys(),
        }
        for (role, _), old, new in zip(before, before.values(), after.values(), strict=True):
            growth = f"{role}: {old >> 20} to {new >> 20} MiB, {new / old - 1:+.1%}"
            passed[growth] = new <= old * (1 + MAX_GROWTH)

        times = await flood(clients, RUNNING + 10 * QUEUED)
        for outcome, each in times.items():
            print(f"{len(each)} {outcome}, after {min(each):.2f} to {max(each):.2f} s")
        passed["The excess was refused before any other ended, and those finished"] = (
            times.keys() == {"finished", "OVERLOADED"}
            and len(times["finished"]) == RUNNING + QUEUED
            and max(times["OVERLOADED"]) < min(times["finished"])
        )
        passed["The engine ended empty again"] = await ends_empty(clients)
    for check, good in passed.items():
        print("ok  " if good else "FAIL", check)
    return all(passed.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--warm-up", type=int, default=WARM_UP)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp:
        model, template, [port] = Path(temp, "tiny"), Path(temp, "chat.jinja"), free_ports(1)
        subprocess.run([sys.executable, "-c", SAVE_MODEL, model], check=True, capture_output=True)
        template.write_text(TEMPLATE)
        # The cache takes memory as it fills, so it is small enough for the warm-up to fill it.
        flags = f"--max-running {RUNNING} --max-queued {QUEUED} --kv-tokens 16384 --threads 1"
        flags += f" --port 0 --grpc-port {port} --api-key {KEY}"
        paths = str(model), "--state-dir", f"{temp}/state", "--chat-template", str(template)
        command = sys.executable, "-m", "torchberry", "serve", *paths, *flags.split()
        with start_server(*command) as server:
            job = soak(server.url, f"127.0.0.1:{port}", arguments.requests, arguments.warm_up)
            sys.exit(not asyncio.run(job))


if __name__ == "__main__":
    main()
