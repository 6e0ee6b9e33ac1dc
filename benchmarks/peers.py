"""torchberry against its peers and its own bare engine: same model, cores and prompts, in turn."""

import asyncio
import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Annotated, Literal, Protocol

import typer

from benchmarks.bare import BareEngine
from benchmarks.llama_cpp import start_llama_cpp
from benchmarks.llama_cpp_tools import write_gguf
from benchmarks.openvino_peer import OPENVINO_READS, OpenVino
from benchmarks.ours import start_torchberry
from benchmarks.workloads import WORKLOADS, Contender, Round, run_round, warm_up
from torchberry.api.archive import EngineSettings
from torchberry.engine.network.checkpoint import open_checkpoint

IDLE_SECONDS = 5
FAR_BEHIND = 2.5
"""A peer so many times slower than the other in the first round runs no more of them."""


class TextContender(Contender, Protocol):
    async def complete(self, prompt: str, output_tokens: int) -> str: ...


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    quantize: Literal["int8"] | None = None,
    workload: Annotated[list[str] | None, typer.Option(help="Default: all.")] = None,
    rounds: int = 5,
) -> None:
    flags = ["--no-speculation", *(["--quantize", quantize] if quantize else [])]
    bare = BareEngine(model, EngineSettings(quantize=quantize, speculation=False))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # llama.cpp is fastest with bfloat16 where the processor multiplies it. OpenVINO reads none.
        usual = "q8_0" if quantize else "f16"
        native = "bf16" if not quantize and "BF16" in bare.model.runner.info.description else usual
        for kind in {usual, native}:
            write_gguf(bare.folder, folder / f"{kind}.gguf", kind)
        ours = stack.enter_context(start_torchberry(model, *flags))
        llama = stack.enter_context(start_llama_cpp(folder / f"{native}.gguf"))
        print(f"\n{model}, {bare.model.runner.info.description}\n")
        peers: list[TextContender] = [llama]
        if open_checkpoint(bare.folder).config.model_type in OPENVINO_READS:
            peers.append(OpenVino(model, folder / f"{usual}.gguf"))
        asyncio.run(_compare(model, ours, bare, peers, workload or list(WORKLOADS), rounds))
        for server in (ours, llama):
            print(f"Peak memory of {server.name}: {server.process.peak_bytes() / 1e6:,.0f} MB")
        idle = ours.process.idle_share_of_a_core(IDLE_SECONDS)
        print(f"Idle, {ours.name} uses {idle:.1%} of a core.")


async def _compare(
    model: str,
    ours: TextContender,
    bare: TextContender,
    peers: list[TextContender],
    names: list[str],
    rounds: int,
) -> None:
    everyone = [ours, *peers, bare]
    texts = {each.name: await each.complete("The capital of France is", 2) for each in everyone}
    if len(set(texts.values())) != 1:
        raise RuntimeError(f"They do not run the same model: {texts}")
    for each in everyone:
        await warm_up(each)
    columns = [each.name for each in everyone]
    columns += ["Over the faster peer", "Share of bare", "First token, ms"]
    print(f"| Tokens/s | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name in names:
        results = await _alternate(model, name, everyone, peers, rounds)
        speeds = {each: median(r.tokens_per_second for r in own) for each, own in results.items()}
        cells = [
            f"{speeds[each]:,.0f}" + " (one round)" * (len(own) < rounds)
            for each, own in results.items()
        ]
        cells.append(f"{speeds[ours.name] / max(speeds[peer.name] for peer in peers):.2f}")
        cells.append(f"{speeds[ours.name] / speeds[bare.name]:.0%}")
        cells.append(f"{1000 * median(r.first_token_seconds for r in results[ours.name]):,.0f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print()


async def _alternate(
    model: str, name: str, servers: Sequence[Contender], peers: Sequence[Contender], rounds: int
) -> dict[str, list[Round]]:
    results: dict[str, list[Round]] = {server.name: [] for server in servers}
    for number in range(rounds):
        for server in servers:
            seed = f"{name} {number}"
            results[server.name].append(await run_round(server, model, WORKLOADS[name], seed))
        first = {peer.name: results[peer.name][0].tokens_per_second for peer in peers}
        behind = {peer for peer, own in first.items() if own * FAR_BEHIND < max(first.values())}
        servers = [server for server in servers if server.name not in behind]
    return results


if __name__ == "__main__":
    typer.run(main)
