"""How many KV pages a model gets."""

import torch

from torchberry.api import limits
from torchberry.api.archive import EngineSettings
from torchberry.engine.cache.sequence import Segment
from torchberry.engine.cache.spec import pages_for
from torchberry.engine.devices.memory import spare_memory
from torchberry.engine.runners.interface import Runner
from torchberry.engine.runners.parallel.leader import Leader
from torchberry.engine.runners.step import StepInput
from torchberry.engine.sampling.device import DeviceSampler
from torchberry.engine.sampling.interface import SampleRequest
from torchberry.engine.sampling.params import SamplingParams
from torchberry.engine.scheduling.budget import MAX_PREFILL_TOKENS, MAX_SEQUENCES
from torchberry.engine.text.tokenizer import Tokenizer

MIN_KV_TOKENS = 256
COSTLIEST = SamplingParams(top_p=0.5, min_p=0.1, logprobs=True, top_logprobs=limits.TOP_LOGPROBS)


def fitting_pages(runner: Runner, settings: EngineSettings, context_pages: int) -> int:
    """By default half of what the weights leave, so that other models and programs have room."""
    on_gpu = runner.info.device.type == "cuda"
    least = pages_for(settings.kv_tokens or MIN_KV_TOKENS)
    if settings.context_length:  # which was asked for, so it is never shortened
        least = max(least, context_pages)
    if isinstance(runner, Leader):
        sharers = 1 if on_gpu else settings.tensor_parallel
        spare = min(runner.each(_spare_pages, least, sharers))
    else:
        spare = _spare_pages(runner, least, 1)
    if settings.kv_tokens:
        return least
    return least + min(spare // 2, settings.max_running * context_pages)


def _spare_pages(runner: Runner, taken: int, sharers: int) -> int:
    page_bytes = runner.info.cache.page_bytes * sharers
    advice = "That is for the KV cache: lower --kv-tokens or --context-length"
    return spare_memory(runner.info.device, taken * page_bytes, advice) // page_bytes


def warm_up(runner: Runner, tokenizer: Tokenizer) -> None:
    """Runs the largest step that a GPU will meet, so that what is free afterwards is truly spare.

    torch's allocator keeps what the step took. Libraries load their kernels meanwhile.
    """
    pages = list(range(pages_for(MAX_PREFILL_TOKENS)))
    runner.allocate(len(pages) + 1)
    prompt = Segment([0] * MAX_PREFILL_TOKENS, 0, MAX_PREFILL_TOKENS, pages, True)
    single = Segment([0], 0, 1, [len(pages)], True)
    logits = runner.run(StepInput.of([prompt] + [single] * (MAX_SEQUENCES - 1))).logits
    # In reverse, which costs a copy of the logits, as any batch with a row to pass over does.
    rows = reversed(range(len(logits)))
    requests = dict.fromkeys(rows, lambda: [SampleRequest(COSTLIEST, 0, 0, [])])
    DeviceSampler(runner.info.logit_width, tokenizer).sample(logits, requests).wait()
    if runner.info.device.type == "cuda":
        torch.cuda.synchronize(runner.info.device)
