"""How many KV pages a model gets."""

from torchberry.api.archive import EngineSettings
from torchberry.engine.devices.memory import spare_memory
from torchberry.engine.loading.warm_up import warm_up
from torchberry.engine.runners.interface import Runner
from torchberry.engine.runners.parallel.leader import Leader
from torchberry.engine.scheduling.batch import pages_for

MIN_KV_TOKENS = 256


def fitting_pages(runner: Runner, settings: EngineSettings, context_pages: int) -> int:
    """By default half of what the weights leave, so that other models and programs have room."""
    on_gpu = runner.info.device.type == "cuda"
    if on_gpu and runner.info.runs_ahead:
        warm_up(runner)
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
    page_bytes = runner.info.page_bytes * sharers
    advice = "That is for the KV cache: lower --kv-tokens or --context-length"
    return spare_memory(runner.info.device, taken * page_bytes, advice) // page_bytes
