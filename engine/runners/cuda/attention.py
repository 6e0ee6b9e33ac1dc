"""Paged attention in Triton. One kernel reads prompts and decodes, in tiles of two sizes.

A program takes one tile and one key head. Its lanes are the tile's tokens times the query heads
that share that key head, so keys and values are read once for all of them.
"""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import math

import torch
import triton
import triton.language as tl

from torchberry.engine.cache.spec import PAGE_SIZE
from torchberry.engine.network.ops import Attention
from torchberry.engine.runners.cuda.metadata import TILE_FIELDS, DeviceMetadata

NO_WINDOW = 1 << 30
PAGE = tl.constexpr(PAGE_SIZE)
FIELDS = tl.constexpr(TILE_FIELDS)
FLOOR = tl.constexpr(-1e30)
"""The best score of a lane that has seen no key. Minus infinity would turn its sums into NaN."""


@triton.jit(do_not_specialize=["window"])
def _attend(
    qkv,
    keys,
    values,
    tiles,
    pages,
    out,
    partials,
    masses,
    window,
    scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
):
    kv_head, tile = tl.program_id(0), tiles + tl.program_id(1) * FIELDS
    first_row, count, past = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    table = pages + tl.load(tile + 3)
    part, parts, first_partial = tl.load(tile + 4), tl.load(tile + 5), tl.load(tile + 6)
    if count == 0:
        return

    lane = tl.arange(0, LANES)
    token = lane // (HEADS // KV_HEADS)
    head = kv_head * (HEADS // KV_HEADS) + lane % (HEADS // KV_HEADS)
    column = tl.arange(0, COLUMNS)[None, :]
    real = (token < count)[:, None] & (column < DIM)
    vector = (first_row + token) * (HEADS + 2 * KV_HEADS) + head
    query = tl.load(qkv + vector[:, None] * DIM + column, real, 0.0)

    end = past + count
    first_block, last_block = tl.maximum(past + 1 - window, 0) // KEYS, tl.cdiv(end, KEYS)
    each = tl.cdiv(last_block - first_block, parts)
    first_block += part * each
    best = tl.full([LANES], FLOOR, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    mixed = tl.zeros([LANES, COLUMNS], tl.float32)
    for block in range(first_block, tl.minimum(first_block + each, last_block)):
        index = block * KEYS + tl.arange(0, KEYS)
        slot = tl.load(table + index // PAGE, index < end, 0).to(tl.int64) * PAGE + index % PAGE
        # The rest of a page may hold anything, NaN included, so it is never read.
        written = (index < end)[:, None] & (column < DIM)
        place = (slot[:, None] * KV_HEADS + kv_head) * DIM + column
        key, value = tl.load(keys + place, written, 0.0), tl.load(values + place, written, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        distance = (past + token)[:, None] - index[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        better = tl.maximum(best, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - better[:, None]), tl.exp2(best - better)
        total = total * fading + tl.sum(weights, 1)
        mixed = tl.dot(
            weights.to(value.dtype), value, mixed * fading[:, None], input_precision="ieee"
        )
        best = better

    total = tl.where(total > 0, total, 1.0)
    mixed /= total[:, None]
    if parts == 1:
        target = out + ((first_row + token) * HEADS + head)[:, None] * DIM + column
        tl.store(target, mixed.to(out.dtype.element_ty), real)
    else:
        partial = (first_partial + part) * HEADS + head
        tl.store(partials + partial[:, None] * DIM + column, mixed, real)
        tl.store(masses + partial, best + tl.log2(total), token < count)


@triton.jit
def _merge(
    tiles,
    partials,
    masses,
    out,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
):
    """Weighs the parts of a split context by the log of each one's sum of exponentials."""
    head, tile = tl.program_id(0), tiles + tl.program_id(1) * FIELDS
    row, parts, first_partial = tl.load(tile), tl.load(tile + 5), tl.load(tile + 6)
    if parts <= 1:
        return
    part, column = tl.arange(0, PARTS), tl.arange(0, COLUMNS)
    partial = (first_partial + part) * HEADS + head
    mass = tl.load(masses + partial, part < parts, FLOOR)
    real = (part < parts)[:, None] & (column < DIM)[None, :]
    mixed = tl.load(partials + partial[:, None] * DIM + column[None, :], real, 0.0)
    weights = tl.exp2(mass - tl.max(mass, 0))
    merged = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights, 0)
    target = out + (row * HEADS + head) * DIM + column
    tl.store(target, merged.to(out.dtype.element_ty), column < DIM)


class PagedAttention:
    """For layers of one shape: chooses the tiles' sizes, and holds split contexts' partial sums."""

    def __init__(
        self, shape: Attention, dtype: torch.dtype, device: torch.device, max_parts: int
    ) -> None:
        self._shape = shape
        self._max_parts = max_parts
        self._columns = max(16, triton.next_power_of_2(shape.head_dim))
        # Wider heads get smaller blocks, to fit the 99 KB of shared memory that every GPU from
        # Ampere on gives a program.
        self._keys = max(16, min(64, 16384 // (self._columns * dtype.itemsize)))
        group = shape.heads // shape.kv_heads
        self._decode_lanes = max(16, triton.next_power_of_2(group))
        self._prompt_lanes = max(self._keys, self._decode_lanes)
        self.tile_tokens = self._prompt_lanes // group
        # A context is split only if it has an extra part, so at most half the parts are first ones.
        self._partials = torch.empty((2 * max_parts, shape.heads, shape.head_dim), device=device)
        self._masses = torch.empty((2 * max_parts, shape.heads), device=device)

    def attend(
        self,
        inputs: DeviceMetadata,
        qkv: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        window: int,
        out: torch.Tensor,
    ) -> None:
        shape, extent = self._shape, inputs.extent
        scale = math.log2(math.e) / math.sqrt(shape.head_dim)
        for tiles, count, lanes in (
            (inputs.prompt_tiles, extent.prompt_tiles, self._prompt_lanes),
            (inputs.decode_tiles, extent.decode_tiles, self._decode_lanes),
        ):
            if count:
                _attend[(shape.kv_heads, count)](
                    *(qkv, keys, values, tiles, inputs.pages, out, self._partials, self._masses),
                    *(window or NO_WINDOW, scale, shape.heads, shape.kv_heads, shape.head_dim),
                    *(self._columns, lanes, self._keys),
                    num_warps=4,
                    num_stages=3,
                )
        if extent.singles:
            _merge[(shape.heads, extent.singles)](
                *(inputs.decode_tiles, self._partials, self._masses, out),
                *(shape.heads, shape.head_dim, self._columns, self._max_parts),
            )
