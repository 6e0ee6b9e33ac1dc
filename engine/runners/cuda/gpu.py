"""What the kernels' tiles and a step's size depend on."""

from typing import NamedTuple

import torch

from torchberry.engine.scheduling.budget import MAX_PREFILL_TOKENS


class Gpu(NamedTuple):
    capability: int
    """90 for sm_90."""
    multiprocessors: int
    memory: int

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        """Triton's interpreter counts as a very small A100."""
        if device.type != "cuda":
            return cls(80, 1, 0)
        own = torch.cuda.get_device_properties(device)
        return cls(10 * own.major + own.minor, own.multi_processor_count, own.total_memory)

    @property
    def takes_large_tiles(self) -> bool:
        """A program may have 227 KB of shared memory. On the others it is sure only of 99 KB."""
        return 90 <= self.capability < 120

    @property
    def multiplies_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def max_prefill_tokens(self) -> int:
        """In one step. The tensors for 8,192 take over a gigabyte."""
        return 8192 if self.memory > 32e9 else MAX_PREFILL_TOKENS
