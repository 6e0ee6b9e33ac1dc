"""torchberry against llama.cpp's server: same model, cores and prompts, in alternating rounds."""

import asyncio
from typing import Annotated

import typer

from benchmarks.comparison import compare, print_heading, print_row
from benchmarks.llama_cpp import LlamaCpp, start_llama_cpp
from benchmarks.ours import Torchberry, start_torchberry
from benchmarks.workloads import WORKLOADS
from torchberry.sources import Source, fetch

IDLE_SECONDS = 10


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    workload: Annotated[list[str] | None, typer.Option(help="Default: all.")] = None,
    rounds: int = 5,
) -> None:
    folder = fetch(Source(model)).weights[0].parent
    with start_torchberry(model) as ours, start_llama_cpp(folder) as peer:
        print_heading(model, ours.name, f"{peer.name}, f16")
        asyncio.run(_compare(ours, peer, workload or list(WORKLOADS), rounds))
        print_row(
            "Peak memory, MB", *(server.process.peak_bytes() / 1e6 for server in (ours, peer))
        )
        idle = ours.process.idle_share_of_a_core(IDLE_SECONDS)
        print(f"\nIdle, {ours.name} uses {idle:.1%} of a core.")


async def _compare(ours: Torchberry, peer: LlamaCpp, names: list[str], rounds: int) -> None:
    texts = {await each.complete("The capital of France is", 8) for each in (ours, peer)}
    if len(texts) != 1:
        raise RuntimeError(f"The servers do not run the same model: {texts}")
    for name in names:
        await compare(name, WORKLOADS[name], ours, peer, rounds)


if __name__ == "__main__":
    typer.run(main)
