"""How much a model takes on its device, and whether it fits."""

import math
from pathlib import Path

import torch
from safetensors import safe_open

from api.errors import ModelLoadError
from api.machine import available_memory
from api.model_files import weight_files

WORKING_BYTES = 256 << 20


def computing_dtype(stored: torch.dtype, device: torch.device) -> torch.dtype:
    """Most processors have no 16-bit products, and widening loses nothing."""
    return torch.float32 if device.type == "cpu" else stored


def spare_memory(device: torch.device, needed: int) -> int:
    """What is left once `needed` more bytes are taken, beside room for a step to work in."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()
    if needed + WORKING_BYTES > free:
        raise ModelLoadError.too_little_memory(needed + WORKING_BYTES, free)
    return free - needed - WORKING_BYTES


def count_parameters(folder: Path) -> int:
    total = 0
    for file in weight_files(folder):
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            total += sum(math.prod(tensors.get_slice(name).get_shape()) for name in names)
    return total
