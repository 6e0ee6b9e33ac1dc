"""Runs the largest step that a GPU will meet, so that what is free afterwards is truly spare."""

import torch

from torchberry.api import limits
from torchberry.engine.runners.interface import MAX_PREFILL_TOKENS, MAX_SEQUENCES, Runner
from torchberry.engine.sampling.device import DeviceSamples
from torchberry.engine.sampling.host import SampleRequest
from torchberry.engine.sampling.params import SamplingParams
from torchberry.engine.scheduling.batch import Segment, pages_for

COSTLIEST = SamplingParams(top_p=0.5, min_p=0.1, logprobs=True, top_logprobs=limits.TOP_LOGPROBS)


def warm_up(runner: Runner) -> None:
    """torch's allocator keeps what the step took. Libraries load their kernels meanwhile."""
    pages = list(range(pages_for(MAX_PREFILL_TOKENS)))
    runner.allocate(len(pages) + 1)
    prompt = Segment([0] * MAX_PREFILL_TOKENS, 0, MAX_PREFILL_TOKENS, pages, True)
    single = Segment([0], 0, 1, [len(pages)], True)
    logits = runner.run([prompt] + [single] * (MAX_SEQUENCES - 1))
    # In reverse, which costs a copy of the logits, as any batch with a row to pass over does.
    draws = {row: [SampleRequest(COSTLIEST, row, 0, [])] for row in reversed(range(len(logits)))}
    DeviceSamples(logits, draws, runner.info.logit_width).wait()
    if runner.info.device.type == "cuda":
        torch.cuda.synchronize(runner.info.device)
