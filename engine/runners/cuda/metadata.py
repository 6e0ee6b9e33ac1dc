"""Everything that a step's kernels must know of a batch, as one array of integers."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchberry.engine.runners.step import StepInput

TILE_FIELDS = 8
"""A tile is some rows of one sequence, and a part of the keys that they see: its first row, its
count of rows, the tokens before them, where their page table starts, which part of how many it is,
where the first part's result goes, and a spare. A tile of zeros is padding.
"""
MIN_PART_TOKENS = 128
MAX_PARTS = 64
"""Of one context, for decoding. With 8 key heads that is some four programs for each SM."""


class Extent(NamedTuple):
    """All that decides which kernels a step launches, and on what grids."""

    rows: int
    wanted: int
    singles: int
    """Sequences that have one row. Each has its first part among the first decode tiles."""
    decode_tiles: int
    prompt_tiles: int

    def sections(self) -> list[int]:
        """The sizes of all but the page tables. Each is a multiple of 16 bytes, since Triton
        compiles again for a pointer that is not.
        """
        tiles = [TILE_FIELDS * self.decode_tiles, TILE_FIELDS * self.prompt_tiles]
        return [size + -size % 4 for size in (*[self.rows] * 4, self.wanted, *tiles)]


@dataclass(frozen=True)
class DeviceMetadata:
    extent: Extent
    tokens: torch.Tensor
    sources: torch.Tensor
    """For each row, which of the carried tokens it takes, or -1."""
    positions: torch.Tensor
    slots: torch.Tensor
    wanted: torch.Tensor
    decode_tiles: torch.Tensor
    prompt_tiles: torch.Tensor
    pages: torch.Tensor

    @classmethod
    def within(cls, buffer: torch.Tensor, extent: Extent) -> "DeviceMetadata":
        sizes = extent.sections()
        return cls(extent, *buffer.split([*sizes, len(buffer) - sum(sizes)]))


class BatchMetadata:
    """A batch, cut into tiles."""

    def __init__(self, step: StepInput, tile_tokens: int, max_parts: int) -> None:
        self._step = step
        self._tiles = decode_tiles, extra_tiles, prompt_tiles = [array("i") for _ in range(3)]
        spans = list(step.each_span())
        # Parts of about one length, so that a long context among short ones is not left to one
        # program. All the contexts together have fewer than `max_parts` extra ones.
        contexts = sum(span.past + 1 for span in spans if span.rows == 1)
        part_tokens, partials = max(MIN_PART_TOKENS, -(-contexts // max_parts)), 0
        for row, rows, past, table in spans:
            if rows == 1:
                parts = past // part_tokens + 1
                decode_tiles.extend((row, 1, past, table, 0, parts, partials, 0))
                for part in range(1, parts):
                    extra_tiles.extend((row, 1, past, table, part, parts, partials, 0))
                partials += parts if parts > 1 else 0
            else:
                # The last tiles see the most keys, so they start first.
                for start in reversed(range(0, rows, tile_tokens)):
                    count = min(tile_tokens, rows - start)
                    prompt_tiles.extend((row + start, count, past + start, table, 0, 1, 0, 0))
        singles, extras, prompts = (len(tiles) // TILE_FIELDS for tiles in self._tiles)
        self.extent = Extent(len(step.tokens), len(step.wanted), singles, singles + extras, prompts)

    def packed(self, extent: Extent) -> NDArray[np.int32]:
        """Padded to an extent that is no smaller than its own."""
        step, (singles, extras, prompts) = self._step, self._tiles
        sizes = extent.sections()
        packed = np.zeros(sum(sizes) + len(step.pages), np.int32)
        tokens, sources, positions, slots, wanted, decode_tiles, prompt_tiles, pages = np.split(
            packed, np.cumsum(sizes)
        )
        sources[:] = slots[:] = -1
        if step.carried:
            sources[[*step.carried.sources]] = [*step.carried.sources.values()]
        for section, values in (
            *((tokens, step.tokens), (positions, step.positions), (slots, step.slots())),
            *((wanted, step.wanted), (pages, step.pages), (prompt_tiles, prompts)),
            *((decode_tiles, singles), (decode_tiles[extent.singles * TILE_FIELDS :], extras)),
        ):
            section[: len(values)] = values
        return packed
