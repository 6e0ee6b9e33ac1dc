"""How far the kernel's next-token distributions lie from those of transformers in float32."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from torchberry.api.machine import usable_cores
from torchberry.cli.models.sources import Source, fetch
from torchberry.engine.cache.sequence import Segment
from torchberry.engine.cache.spec import Capacity, pages_for
from torchberry.engine.kernel import binding
from torchberry.engine.models import program_of
from torchberry.engine.network.checkpoint import open_checkpoint
from torchberry.engine.runners.cpu import CpuRunner
from torchberry.engine.runners.step import StepInput

PASSAGES, LENGTH = 4, 500
TOPICS = ("objects", "execmodel", "types", "debugger")


@torch.no_grad()
def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", text: Path | None = None) -> None:
    """Over four passages of 500 tokens: of TEXT, or of the manual that comes with Python."""
    folder = fetch(Source(model)).folder
    passages = _passages(folder, text)
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    right = reference(torch.tensor(passages)).logits.flatten(0, 1).log_softmax(-1)
    checkpoint, pages = open_checkpoint(folder), list(range(pages_for(LENGTH)))
    kernel = binding.instruction_sets()[0]
    print(f"| {model}, {kernel} | Mean KL | Same likeliest token |\n|---|---|---|")
    for quantize in (None, "int8"):
        runner = CpuRunner(program_of(checkpoint), checkpoint, kernel, usable_cores(), quantize)
        runner.allocate(Capacity.of_each(len(pages)))
        logits = [
            runner.run(StepInput.of([Segment(ids, 0, LENGTH, pages, LENGTH)])).logits
            for ids in passages
        ]
        found = torch.cat(logits).log_softmax(-1)
        divergence = (right.exp() * (right - found)).sum(-1).mean()
        same = (right.argmax(-1) == found.argmax(-1)).float().mean()
        print(f"| {quantize or 'as stored'} | {divergence:.5f} | {same:.1%} |")


def _passages(folder: Path, text: Path | None) -> list[list[int]]:
    encode = AutoTokenizer.from_pretrained(folder).encode
    if text is None:
        return [encode(" ".join(topics[name].split()))[:LENGTH] for name in TOPICS]
    ids = encode(text.read_text())
    if len(ids) < PASSAGES * LENGTH:
        raise typer.BadParameter(f"{text} has {len(ids)} tokens, not {PASSAGES * LENGTH}")
    return [ids[start : start + LENGTH] for start in range(0, PASSAGES * LENGTH, LENGTH)]


if __name__ == "__main__":
    typer.run(main)
