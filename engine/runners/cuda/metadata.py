"""Everything that a step's kernels must know of a batch, as one array of integers."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchberry.engine.scheduling.batch import PAGE_SIZE, Segment

TILE_FIELDS = 8
"""A tile is some rows of one sequence, and a part of the keys that they see: its first row, its
count of rows, the tokens before them, where their page table starts, which part of how many it is,
where the first part's result goes, and a spare. A tile of zeros is padding.
"""
MIN_PART_TOKENS = 128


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
        return [size + -size % 4 for size in (self.rows, self.rows, self.rows, self.wanted, *tiles)]


@dataclass(frozen=True)
class Inputs:
    extent: Extent
    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    wanted: torch.Tensor
    decode_tiles: torch.Tensor
    prompt_tiles: torch.Tensor
    pages: torch.Tensor

    @classmethod
    def within(cls, buffer: torch.Tensor, extent: Extent) -> "Inputs":
        sizes = extent.sections()
        return cls(extent, *buffer.split([*sizes, len(buffer) - sum(sizes)]))


class BatchMetadata:
    """A batch, cut into tiles."""

    def __init__(self, batch: list[Segment], tile_tokens: int, max_parts: int) -> None:
        self._lists = [array("i") for _ in range(7)]
        tokens, positions, slots, wanted, decode_tiles, prompt_tiles, pages = self._lists
        # Parts of about one length, so that a long context among short ones is not left to one
        # program. All the contexts together have fewer than `max_parts` extra ones.
        contexts = sum(segment.end for segment in batch if segment.end - segment.past == 1)
        part_tokens = max(MIN_PART_TOKENS, -(-contexts // max_parts))
        extra_tiles, partials = array("i"), 0
        for segment in batch:
            past, end, own = segment.past, segment.end, segment.pages
            row, table = len(slots), len(pages)
            tokens.extend(segment.tokens)
            positions.extend(segment.positions)
            pages.fromlist(own)
            if end - past == 1:
                slots.append(own[past // PAGE_SIZE] * PAGE_SIZE + past % PAGE_SIZE)
                parts = -(-end // part_tokens)
                decode_tiles.extend((row, 1, past, table, 0, parts, partials, 0))
                for part in range(1, parts):
                    extra_tiles.extend((row, 1, past, table, part, parts, partials, 0))
                partials += parts if parts > 1 else 0
            else:
                slots.extend(
                    [own[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(past, end)]
                )
                # The last tiles see the most keys, so they start first.
                for start in reversed(range(past, end, tile_tokens)):
                    count = min(tile_tokens, end - start)
                    prompt_tiles.extend((row + start - past, count, start, table, 0, 1, 0, 0))
            if segment.wants_logits:
                wanted.append(len(slots) - 1)
        singles = len(decode_tiles) // TILE_FIELDS
        self._extra_tiles = extra_tiles
        self.extent = Extent(
            rows=len(slots),
            wanted=len(wanted),
            singles=singles,
            decode_tiles=singles + len(extra_tiles) // TILE_FIELDS,
            prompt_tiles=len(prompt_tiles) // TILE_FIELDS,
        )

    def packed(self, extent: Extent) -> NDArray[np.int32]:
        """Padded to an extent that is no smaller than its own."""
        sizes = [*extent.sections(), len(self._lists[-1])]
        packed = np.zeros(sum(sizes), np.int32)
        sections, start = [], 0
        for size in sizes:
            sections.append(packed[start : start + size])
            start += size
        _, _, slots, _, decode_tiles, _, _ = sections
        slots.fill(-1)
        for section, values in zip(sections, self._lists, strict=True):
            section[: len(values)] = values
        decode_tiles[extent.singles * TILE_FIELDS :][: len(self._extra_tiles)] = self._extra_tiles
        return packed
