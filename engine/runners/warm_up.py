"""Runs the largest step that a GPU will meet, so that what is free afterwards is truly spare."""

import torch

from torchberry.api import limits
from torchberry.engine.decoding.draws import Draw
from torchberry.engine.decoding.params import SamplingParams
from torchberry.engine.decoding.picking import Picking
from torchberry.engine.runners.interface import MOST_CHUNK, MOST_SEQUENCES, Runner
from torchberry.engine.scheduling.batch import Segment, pages_for

COSTLIEST = SamplingParams(top_p=0.5, min_p=0.1, logprobs=True, top_logprobs=limits.TOP_LOGPROBS)


def warm_up(runner: Runner) -> None:
    """torch's allocator keeps what the step took. Libraries load their kernels meanwhile."""
    pages = list(range(pages_for(MOST_CHUNK)))
    runner.allocate(len(pages) + 1)
    prompt = Segment([0] * MOST_CHUNK, 0, MOST_CHUNK, pages, True)
    single = Segment([0], 0, 1, [len(pages)], True)
    logits = runner.run([prompt] + [single] * (MOST_SEQUENCES - 1))
    # In reverse, which costs a copy of the logits, as any batch with a row to pass over does.
    draws = {row: [Draw(COSTLIEST, row, 0, [])] for row in reversed(range(len(logits)))}
    Picking(logits, draws, runner.traits.logit_width).wait()
    if runner.traits.device.type == "cuda":
        torch.cuda.synchronize(runner.traits.device)
