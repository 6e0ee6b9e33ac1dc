"""Runs two servers in alternating rounds, and prints their medians as rows of a table."""

from statistics import median

from benchmarks.workloads import Contender, Round, Workload, run_round


async def compare(
    title: str,
    model: str,
    workload: Workload,
    ours: Contender,
    other: Contender,
    rounds: int,
    streams: bool = True,
) -> None:
    results: list[list[Round]] = [[], []]
    for number in range(rounds):
        for side, server in enumerate((ours, other)):
            # Two settings of one server must not find each other's prompts in its cache.
            seed = f"{title} {number} {side * (ours.name == other.name)}"
            results[side].append(await run_round(server, model, workload, seed))
    print_row(f"{title}, tokens/s", *(median(r.tokens_per_second for r in own) for own in results))
    waits = (1000 * median(r.first_token_seconds for r in own) for own in results)
    if streams:
        print_row(f"{title}, first token, ms", *waits)


def print_heading(title: str, ours: str, other: str) -> None:
    print(f"\n| {title} | {ours} | {other} | Ratio |\n|---|---|---|---|")


def print_row(title: str, ours: float, other: float) -> None:
    print(f"| {title} | {ours:,.1f} | {other:,.1f} | {ours / other:.2f} |", flush=True)
