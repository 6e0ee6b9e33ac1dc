"""The Triton kernels that treat each row of a batch by itself. Every tensor is contiguous."""

# Triton reads a kernel's annotations as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import torch
import triton
import triton.language as tl

from torchberry.engine.network.ops import Attention

BLOCK = 1024
"""About so many values go to one program."""

# Triton compiles again for an integer that is 1 or a multiple of 16, unless it is told not to.
kernel = triton.jit(do_not_specialize=["count"])


@kernel
def _embed(
    tokens,
    sources,
    carried,
    table,
    residual,
    count,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, column = index // HIDDEN, index % HIDDEN
    real = row < count
    token = tl.load(tokens + row, real, 0).to(tl.int64)
    source = tl.load(sources + row, real, -1)
    token = tl.where(source >= 0, tl.load(carried + source, source >= 0, 0), token)
    tl.store(residual + index, tl.load(table + token * HIDDEN + column, real).to(tl.float32), real)


def embed(
    tokens: torch.Tensor,
    sources: torch.Tensor,
    carried: torch.Tensor,
    table: torch.Tensor,
    residual: torch.Tensor,
) -> None:
    """A row whose source is not negative takes that one of `carried` as its token."""
    count, hidden = residual.shape
    _embed[(triton.cdiv(count * hidden, BLOCK),)](
        tokens, sources, carried, table, residual, count, hidden, BLOCK
    )


@kernel
def _add_rms_norm(
    residual,
    change,
    weight,
    out,
    count,
    epsilon,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    index, real = row * HIDDEN + column, (row < count) & (column < HIDDEN)
    x = tl.load(residual + index, real, 0.0).to(tl.float32)
    gain = tl.load(weight + column, column < HIDDEN, 0.0)
    if change is not None:
        x += tl.load(change + index, real, 0.0).to(tl.float32)
        tl.store(residual + index, x, real)
    normed = x * tl.rsqrt(tl.sum(x * x, 1) / HIDDEN + epsilon)[:, None] * gain
    tl.store(out + index, normed.to(out.dtype.element_ty), real)


def add_rms_norm(
    residual: torch.Tensor,
    change: torch.Tensor | None,
    weight: torch.Tensor,
    epsilon: float,
    out: torch.Tensor,
) -> None:
    """Adds the change to the residual, in place, and writes the sum's norm."""
    count, hidden = residual.shape
    columns = triton.next_power_of_2(hidden)
    rows = max(1, BLOCK // columns)
    _add_rms_norm[(triton.cdiv(count, rows),)](
        *(residual, change, weight, out, count, epsilon, hidden, rows, columns),
        num_warps=min(max(4, columns // 256), 16),
    )


@kernel
def _rotate_and_cache(
    qkv,
    positions,
    slots,
    frequencies,
    query_norm,
    key_norm,
    keys,
    values,
    count,
    epsilon,
    rotary_scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    VECTORS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    # A vector is one head of one row: a query, a key or a value.
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    row, head = vector // (HEADS + 2 * KV_HEADS), vector % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    column = tl.arange(0, COLUMNS)[None, :]
    inside = column < HALF
    real = (row < count) & inside
    # A column has two of a head's dimensions: one of PAIRS that rotate, or two that do not.
    if PAIRS == HALF:
        low, high = column, column + HALF
    else:
        low = tl.where(column < PAIRS, column, column + PAIRS)
        high = tl.where(column < PAIRS, column + PAIRS, column + HALF)
    source = qkv + vector * (2 * HALF)
    first, second = tl.load(source + low, real, 0.0), tl.load(source + high, real, 0.0)
    position = tl.load(positions + row, row < count, 0)
    slot = tl.load(slots + row, row < count, -1).to(tl.int64)

    a, b = first.to(tl.float32), second.to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + epsilon)[:, None]
        a *= scale * tl.where(
            is_query, tl.load(query_norm + low, inside, 0.0), tl.load(key_norm + low, inside, 0.0)
        )
        b *= scale * tl.where(
            is_query, tl.load(query_norm + high, inside, 0.0), tl.load(key_norm + high, inside, 0.0)
        )
    if frequencies is not None:
        angle = position.to(tl.float32) * tl.load(frequencies + column, column < PAIRS, 0.0)
        length = tl.where(column < PAIRS, rotary_scale, 1.0)
        cosine, sine = tl.cos(angle) * length, tl.sin(angle) * length
        a, b = a * cosine - b * sine, b * cosine + a * sine
    rotated_first, rotated_second = a.to(first.dtype), b.to(first.dtype)

    tl.store(source + low, rotated_first, real & is_query)
    tl.store(source + high, rotated_second, real & is_query)
    cached = real & (slot >= 0) & (head >= HEADS)
    target = (slot * KV_HEADS + (head - HEADS) % KV_HEADS) * (2 * HALF)
    tl.store(keys + target + low, rotated_first, cached & ~is_value)
    tl.store(keys + target + high, rotated_second, cached & ~is_value)
    tl.store(values + target + low, first, cached & is_value)
    tl.store(values + target + high, second, cached & is_value)


def rotate_and_cache(
    layer: Attention,
    gains: list[torch.Tensor],
    frequencies: torch.Tensor | None,
    qkv: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
) -> None:
    """Queries are rotated where they lie. A row whose slot is negative is not cached.

    `gains` and `frequencies` are the values of the layer's head norms and its rotary embedding.
    """
    count, half = qkv.shape[0], layer.head_dim // 2
    columns = triton.next_power_of_2(half)
    vectors = max(1, BLOCK // columns // 2)
    epsilon = layer.head_norms[0].epsilon if layer.head_norms else 0.0
    scale = float(layer.rotary.scale) if layer.rotary else 1.0
    pairs = half if frequencies is None else len(frequencies)
    _rotate_and_cache[(triton.cdiv(count * (layer.heads + 2 * layer.kv_heads), vectors),)](
        *(qkv, positions, slots, frequencies, *(gains or (None, None)), keys, values),
        *(count, epsilon, scale, layer.heads, layer.kv_heads, half, pairs, vectors, columns),
    )


@kernel
def _gated_silu(gate_up, out, count, INNER: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = index // INNER
    real = row < count
    source = gate_up + row * INNER + index
    gate = tl.load(source, real, 0.0).to(tl.float32)
    up = tl.load(source + INNER, real, 0.0).to(tl.float32)
    tl.store(out + index, (gate / (1 + tl.exp(-gate)) * up).to(out.dtype.element_ty), real)


def gated_silu(gate_up: torch.Tensor, out: torch.Tensor) -> None:
    count, inner = out.shape
    _gated_silu[(triton.cdiv(count * inner, BLOCK),)](gate_up, out, count, inner, BLOCK)
