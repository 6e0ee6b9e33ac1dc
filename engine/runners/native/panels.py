"""Packs matrices as the kernel reads them, and keeps alive all that it holds pointers into."""

import numpy as np
import torch
from torch.nn import functional

from engine.runners.native import binding

PANEL = 16
PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)
ARENA_BYTES = 256 << 20


class Panels:
    def __init__(self, dtype: torch.dtype) -> None:
        self.precision = PRECISIONS.index(dtype)
        self._dtype = dtype
        self._kept: list[torch.Tensor] = []
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool) -> binding.Matrix:
        """Lays [outputs, inputs] out as [panel][input][16 outputs]."""
        rows = _in_pairs_of_panels(weight.to(self._dtype).contiguous(), gated)
        outputs, inputs = rows.shape
        # bfloat16 columns j and j + 8 share a word: see `widen` in kernel/lanes.h.
        halves = 2 if self._dtype == torch.bfloat16 else 1
        ordered = rows.view(-1, halves, PANEL // halves, inputs).permute(0, 3, 2, 1)
        panels = self._reserve(rows.nbytes).view(self._dtype).view(ordered.shape).copy_(ordered)
        biases = None if bias is None else _in_pairs_of_panels(bias[:, None], gated)
        return binding.Matrix(panels.data_ptr(), self.floats(biases), outputs, inputs)

    def floats(self, tensor: torch.Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._kept.append(tensor.float().contiguous())
        return self._kept[-1].data_ptr()

    def _reserve(self, size: int) -> torch.Tensor:
        """Matrices lie end to end in large blocks, which the system backs with huge pages."""
        if len(self._arena) < size:
            self._arena = untouched(max(size, ARENA_BYTES))
            self._kept.append(self._arena)
        reserved, self._arena = self._arena[:size], self._arena[size:]
        return reserved


def _in_pairs_of_panels(rows: torch.Tensor, gated: bool) -> torch.Tensor:
    """Pads the rows to whole pairs. A gated pair is a panel of gates and its panel of ups."""
    if not gated:
        missing = -len(rows) % (2 * PANEL)
        return functional.pad(rows, (0, 0, 0, missing)) if missing else rows
    halves = rows.view(2, -1, rows.shape[1])
    halves = functional.pad(halves, (0, 0, 0, -halves.shape[1] % PANEL))
    return halves.view(2, -1, PANEL, rows.shape[1]).transpose(0, 1).flatten(0, 2)


def untouched(size: int) -> torch.Tensor:
    """Bytes that start on a cache line, and take no memory until they are written."""
    block = np.empty(size + 64, np.uint8)
    return torch.from_numpy(block[-block.ctypes.data % 64 :][:size])
