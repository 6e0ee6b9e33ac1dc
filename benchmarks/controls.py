"""What sampling and a schema cost; beams and an encoder-decoder model against transformers."""

import asyncio
from dataclasses import replace

import typer

from benchmarks.comparison import compare, print_heading
from benchmarks.generate import Generate
from benchmarks.ours import Torchberry, start_torchberry
from benchmarks.workloads import WORKLOADS, Workload

SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
SAMPLING = {
    "temperature": 1,
    "topP": 0.9,
    "repetitionPenalty": 1.1,
    "frequencyPenalty": 0.2,
    "presencePenalty": 0.2,
}
PERSON = {
    "name": {"type": "string", "maxLength": 24},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "reader"]},
    "joined": {"type": "string", "format": "date"},
    "about": {"type": "string"},
}
PEOPLE = {"type": "object", "properties": PERSON, "required": list(PERSON)}
# A format takes no `minTokens`, so it is one that no workload is long enough to complete.
SCHEMA = {
    "responseFormat": {"jsonSchema": {"type": "array", "items": PEOPLE, "minItems": 9}},
    "minTokens": 0,
}
SEARCH = Workload(clients=1, prompt_tokens=32, output_tokens=64)
MIXED = Workload(clients=16, prompt_tokens=128, output_tokens=64, mixed=True)


def main(rounds: int = 5) -> None:
    with start_torchberry(SMOL, T5) as ours:
        asyncio.run(_compare(ours, rounds))


async def _compare(ours: Torchberry, rounds: int) -> None:
    print_heading(SMOL, "topP and penalties", "greedy")
    await compare("CROWD", SMOL, WORKLOADS["CROWD"], replace(ours, controls=SAMPLING), ours, rounds)
    print_heading("", "JSON Schema", "free")
    await compare("CROWD", SMOL, WORKLOADS["CROWD"], replace(ours, controls=SCHEMA), ours, rounds)
    print_heading("", ours.name, Generate.name)
    beams = replace(ours, controls={"beams": {"width": 4}})
    await compare(
        "4 beams", SMOL, SEARCH, beams, Generate(SMOL, num_beams=4), rounds, streams=False
    )
    t5 = replace(ours, controls={"model": T5})
    await compare("flan-t5-small, 16 clients", T5, MIXED, t5, Generate(T5), rounds, streams=False)


if __name__ == "__main__":
    typer.run(main)
