"""How long `torchberry serve` takes to be ready, as stored and in int4."""

import tempfile
import time
from pathlib import Path
from statistics import median

import typer

from benchmarks.ours import start_torchberry

INT4 = ("--quantize", "int4")


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", rounds: int = 3) -> None:
    with tempfile.TemporaryDirectory() as cache:

        def start(*flags: str) -> tuple[float, int]:
            began = time.perf_counter()
            with start_torchberry(model, *flags, cache=Path(cache)) as server:
                return time.perf_counter() - began, server.process.peak_bytes()

        first = start(*INT4)
        stored, later = zip(*((start(), start(*INT4)) for _ in range(rounds)), strict=True)
    print(f"| {model} | Seconds | Peak MB |\n|---|---|---|")
    for name, starts in (("As stored", stored), ("int4, first", [first]), ("int4, later", later)):
        seconds, peak = map(median, zip(*starts, strict=True))
        print(f"| {name} | {seconds:.1f} | {peak / 1e6:,.0f} |")


if __name__ == "__main__":
    typer.run(main)
