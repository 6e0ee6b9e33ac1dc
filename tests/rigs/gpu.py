"""The CUDA runner and its torch twin, on the GPU or under Triton's interpreter."""

import random

import pytest
import torch

from torchberry.engine.cache.sequence import Segment
from torchberry.engine.cache.spec import PAGE_SIZE, Capacity, pages_for
from torchberry.engine.models import program_of
from torchberry.engine.network.checkpoint import open_checkpoint
from torchberry.engine.runners import plain_torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
# The interpreter's products of bfloat16 are wrong.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]
PAGES = 96
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def torch_runner(folder):
    """In the stored precision, as on a GPU."""
    checkpoint = open_checkpoint(folder)
    runner = plain_torch.TorchRunner(program_of(checkpoint), checkpoint, DEVICE, checkpoint.dtype)
    runner.allocate(Capacity.of_each(PAGES))
    return runner


def cuda_runner(folder, dtype=None, **options):
    from torchberry.engine.runners.cuda.runner import CudaRunner

    checkpoint = open_checkpoint(folder)
    dtype = dtype or checkpoint.dtype
    runner = CudaRunner(program_of(checkpoint), checkpoint, DEVICE, dtype, **options)
    runner.allocate(Capacity.of_each(PAGES))
    with torch.inference_mode():
        for block in (each for pool in runner.ops.kv.tensors.values() for each in pool):
            block.fill_(torch.nan)  # so that reading what was never written shows
    return runner


def ragged_steps(ends, vocabulary=261):
    """Batches in which sequence i reaches `ends[i][step]`, over shuffled pages.

    The last sequence begins on the first one's first two pages, once that has filled them.
    """
    rng = random.Random(0)
    free = rng.sample(range(PAGES), PAGES)
    texts = [rng.choices(range(vocabulary), k=own[-1]) for own in ends]
    pages = [[free.pop() for _ in range(pages_for(own[-1]))] for own in ends]
    shared = 2 * PAGE_SIZE
    texts[-1][:shared], pages[-1][:2] = texts[0][:shared], pages[0][:2]
    pasts = [0] * (len(ends) - 1) + [shared]
    for step in zip(*ends, strict=True):
        yield [
            Segment(texts[i], pasts[i], end, pages[i][: pages_for(end)], (i + end) % 5 > 0)
            for i, end in enumerate(step)
            if end > pasts[i]
        ]
        pasts = list(map(max, pasts, step))
