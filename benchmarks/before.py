"""This checkout against an earlier one, to see what a change does to plain requests."""

import asyncio
from dataclasses import replace
from pathlib import Path

import typer

from benchmarks.comparison import compare, print_heading
from benchmarks.ours import start_torchberry
from benchmarks.workloads import WORKLOADS


def main(
    checkout: Path, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rounds: int = 9
) -> None:
    """CHECKOUT must have its kernel built, as `make test` there does."""
    with start_torchberry(model) as now, start_torchberry(model, checkout=checkout) as before:
        print_heading(model, "now", "before")
        before = replace(before, name="before")  # so that both are sent the same prompts
        for name, workload in WORKLOADS.items():
            asyncio.run(compare(name, model, workload, now, before, rounds))


if __name__ == "__main__":
    typer.run(main)
