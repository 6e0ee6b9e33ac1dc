"""Whether a model fits its device."""

import math
from pathlib import Path

import torch
from safetensors import safe_open

from api.archive import EngineSettings
from api.errors import ModelLoadError
from api.machine import available_memory
from api.model_files import weight_files
from engine.runners.interface import Runner
from engine.scheduling.batch import pages_for

WORKING_BYTES = 256 << 20
LEAST_KV_TOKENS = 256


def spare_memory(device: torch.device, needed: int) -> int:
    """What is left once `needed` more bytes are taken, beside room for a step to work in."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()
    if needed + WORKING_BYTES > free:
        raise ModelLoadError.too_little_memory(needed + WORKING_BYTES, free)
    return free - needed - WORKING_BYTES


def fitting_pages(runner: Runner, settings: EngineSettings, context_pages: int) -> int:
    """By default half of what the weights leave, so that other models and programs have room."""
    traits = runner.traits
    least = pages_for(settings.kv_tokens or LEAST_KV_TOKENS)
    spare = spare_memory(traits.device, least * traits.page_bytes)
    if settings.kv_tokens:
        return least
    return least + min(spare // 2 // traits.page_bytes, settings.max_running * context_pages)


def count_parameters(folder: Path) -> int:
    total = 0
    for file in weight_files(folder):
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            total += sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
    return total
