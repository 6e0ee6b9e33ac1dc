"""torchberry against llama.cpp's server: same model, cores and prompts, in alternating rounds."""

import asyncio
from statistics import median
from typing import Annotated

import typer

from benchmarks.llama_cpp import LlamaCpp, start_llama_cpp
from benchmarks.ours import Torchberry, start_torchberry
from benchmarks.workloads import WORKLOADS, Round, Server, run_round
from torchberry.sources import Source, fetch

IDLE_SECONDS = 10


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    workload: Annotated[list[str] | None, typer.Option(help="Default: all.")] = None,
    rounds: int = 5,
) -> None:
    folder = fetch(Source(model)).weights[0].parent
    with start_torchberry(model) as ours, start_llama_cpp(folder) as peer:
        print(f"| {model} | {ours.name} | {peer.name}, f16 | Ratio |\n|---|---|---|---|")
        asyncio.run(_compare(ours, peer, workload or list(WORKLOADS), rounds))
        _row("Peak memory, MB", *(server.process.peak_bytes() / 1e6 for server in (ours, peer)))
        idle = ours.process.idle_share_of_a_core(IDLE_SECONDS)
        print(f"\nIdle, {ours.name} uses {idle:.1%} of a core.")


async def _compare(ours: Torchberry, peer: LlamaCpp, names: list[str], rounds: int) -> None:
    texts = {await each.complete("The capital of France is", 8) for each in (ours, peer)}
    if len(texts) != 1:
        raise RuntimeError(f"The servers do not run the same model: {texts}")
    servers: list[Server] = [ours, peer]
    for name in names:
        results: list[list[Round]] = [[], []]
        for number in range(rounds):
            for server, own in zip(servers, results, strict=True):
                own.append(await run_round(server, WORKLOADS[name], f"{name} {number}"))
        _row(f"{name}, tokens/s", *(median(r.tokens_per_second for r in own) for own in results))
        waits = (1000 * median(r.first_token_seconds for r in own) for own in results)
        _row(f"{name}, first token, ms", *waits)


def _row(title: str, ours: float, peer: float) -> None:
    print(f"| {title} | {ours:,.0f} | {peer:,.0f} | {ours / peer:.2f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
