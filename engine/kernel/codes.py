"""Packs the codes of a quantized checkpoint into the panels of src/codes.h."""

import ctypes
from typing import NamedTuple

import torch
from torch.nn import functional

from torchberry.engine.kernel.binding import CCodebook, CMatrix, WeightFormat
from torchberry.engine.kernel.packing import FORMATS, GROUP, PANEL, in_panels, padded

MIN_RUN = 4
"""Inputs that share a scale must be a multiple of so many, unless they are a whole row."""


class _AsHalf(NamedTuple):
    """How a code at the top of 16 bits becomes a float16, and what that stands for."""

    shift: int
    mask: int
    bits: int = 0
    zero: float = 0
    factor: float = 1


KINDS = {
    "uint4": _AsHalf(12, 0x000F, 0x6400, zero=1024),
    "uint8": _AsHalf(8, 0x00FF, 0x6400, zero=1024),
    "e2m1": _AsHalf(3, 0x8E00, factor=2**14),
    "e4m3": _AsHalf(1, 0xBF80, factor=2**8),
}


def takes_run(run: int, inputs: int) -> bool:
    return run >= inputs or run % MIN_RUN == 0


def pack_codes(
    kind: str,
    codes: torch.Tensor,
    run: int,
    scales: torch.Tensor,
    zeros: torch.Tensor | int,
    gated: bool,
) -> CMatrix:
    """Its arguments are the fields of `network.codes.Codes`."""
    how, inputs, is_narrow = KINDS[kind], codes.shape[1], kind in ("uint4", "e2m1")
    codes = functional.pad(codes.contiguous(), (0, -inputs % GROUP))
    if is_narrow:
        codes = codes[:, ::2] | codes[:, 1::2] << 4

    def by_panel(values: torch.Tensor) -> torch.Tensor:
        return in_panels(values, gated).mT.contiguous()

    panels, kept = by_panel(codes.contiguous().view(torch.int16)), [by_panel(scales)]
    book = CCodebook(kept[0].data_ptr(), None, FORMATS[scales.dtype], run, *how)
    if run >= inputs:
        book.run = padded(inputs, GROUP)
    if isinstance(zeros, int):
        book.zero += zeros
    else:
        kept.append(by_panel((zeros.float() + how.zero).half()))
        book.zeros = kept[-1].data_ptr()
    format = WeightFormat.CODES_4 if is_narrow else WeightFormat.CODES_8
    matrix = CMatrix(format=format, outputs=len(panels) * PANEL, inputs=inputs, scale=1)
    matrix.point(panels=panels)
    matrix.codebook, matrix._codebook = ctypes.addressof(book), (book, kept)
    return matrix
