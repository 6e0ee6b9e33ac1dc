"""Each Triton kernel against its part of the torch forward pass."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from tests.rigs.gpu import DEVICE, DTYPES, PAGES, ragged_steps
from torchberry.engine.cache.spec import PAGE_SIZE
from torchberry.engine.network.ops import Attention, Rotary
from torchberry.engine.network.weights import Norm
from torchberry.engine.runners import plain_torch
from torchberry.engine.runners.cuda import rowwise
from torchberry.engine.runners.cuda.attention import PagedAttention
from torchberry.engine.runners.cuda.metadata import BatchMetadata, DeviceMetadata
from torchberry.engine.runners.step import StepInput

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def normal(*sizes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(sizes))
    return torch.randn(sizes, generator=generator).to(DEVICE, dtype)


def assert_close(found, right):
    tolerance = TOLERANCES[found.dtype]
    torch.testing.assert_close(found, right.to(found.dtype), atol=tolerance, rtol=tolerance)


def test_embed(dtype):
    table, residual = normal(50, 300, dtype=dtype), normal(6, 300)
    tokens = torch.tensor([49, 0, 0, 0, 7], dtype=torch.int32, device=DEVICE)
    sources = torch.tensor([-1, 2, -1, 0, -1], dtype=torch.int32, device=DEVICE)
    right = torch.cat([table[[49, 30, 0, 10, 7]].float(), residual[5:]])
    rowwise.embed(tokens, sources, torch.tensor([10, 20, 30], device=DEVICE), table, residual[:5])
    assert torch.equal(residual, right)


@pytest.mark.parametrize(("rows", "hidden"), [(1, 4096), (19, 60), (3, 896)])
@pytest.mark.parametrize("adds", [True, False])
def test_add_rms_norm(dtype, rows, hidden, adds):
    residual, weight = normal(rows, hidden), normal(hidden)
    change = normal(rows + 1, hidden, dtype=dtype)[:rows] if adds else None
    total, out = residual + change if adds else residual.clone(), residual.to(dtype, copy=True)
    rowwise.add_rms_norm(residual, change, weight, 0.1, out)
    assert torch.equal(residual, total)
    assert_close(out, functional.rms_norm(total, [hidden], weight, 0.1))


@pytest.mark.parametrize(("rows", "inner"), [(1, 3072), (21, 77)])
def test_gated_silu(dtype, rows, inner):
    gate_up, out = normal(rows, 2 * inner, dtype=dtype) * 4, normal(rows, inner, dtype=dtype)
    gate_up[0, :2] = torch.tensor([-1000, 1000])
    gate, up = gate_up.float().chunk(2, 1)
    rowwise.gated_silu(gate_up, out)
    assert_close(out, functional.silu(gate) * up)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotated", "norms"),
    [(4, 2, 128, 128, True), (7, 1, 22, 22, False), (3, 1, 128, 96, True), (2, 2, 22, 0, False)],
)
def test_rotate_and_cache(dtype, heads, kv_heads, dim, rotated, norms):
    gains, norm = list(normal(2, dim)) if norms else [], Norm.of("norm", dim, 0.1)
    rotary = Rotary(None, 1.2) if rotated else None
    layer = Attention(heads, kv_heads, dim, rotary, head_norms=(norm, norm) if norms else None)
    positions = torch.tensor([0, 1, 15, 16, 131071], dtype=torch.int32, device=DEVICE)
    slots = torch.tensor([31, 0, -1, 16, 15], dtype=torch.int32, device=DEVICE)
    frequencies = 1e4 ** -(torch.arange(0, rotated, 2, device=DEVICE) / dim)
    qkv = normal(5, heads + 2 * kv_heads, dim, dtype=dtype)
    cache = normal(2, 32, kv_heads, dim, dtype=dtype)

    query, key, value = qkv.to(torch.float32, copy=True).split([heads, kv_heads, kv_heads], 1)
    if norms:
        query = functional.rms_norm(query, [dim], gains[0], 0.1)
        key = functional.rms_norm(key, [dim], gains[1], 0.1)
    angles = positions[:, None, None] * frequencies
    query, key = (
        plain_torch.rotate(x, angles.cos() * 1.2, angles.sin() * 1.2) for x in (query, key)
    )
    right = cache.to(torch.float32, copy=True)
    right[:, slots[slots >= 0]] = torch.stack([key, value])[:, slots >= 0]

    given = frequencies if rotated else None
    rowwise.rotate_and_cache(layer, gains, given, qkv.flatten(1), positions, slots, *cache)
    assert_close(qkv[:, :heads], query)
    assert_close(cache, right)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window"),
    [(4, 1, 128, 0), (6, 2, 10, 21), (7, 1, 64, 150), (1, 1, 256, 0), (24, 1, 16, 1)],
)
def test_attention(dtype, heads, kv_heads, dim, window):
    """Single tokens beside chunks, at and around page boundaries; two contexts are split."""
    ends = [(400, 401), (0, 1), (15, 16), (16, 17), (5, 40), (128, 129), (0, 35)]
    _, batch = ragged_steps(ends)
    cache = torch.full((2, PAGES * PAGE_SIZE, kv_heads, dim), torch.nan, dtype=dtype, device=DEVICE)
    slots = [
        [s.pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(s.end)] for s in batch
    ]
    for own in slots:
        cache[:, own] = normal(2, len(own), kv_heads, dim, dtype=dtype)
    lengths = [len(segment) for segment in batch]
    qkv = normal(sum(lengths), heads + 2 * kv_heads, dim, dtype=dtype) * 2
    right = [
        plain_torch.attend(queries.float(), *cache[:, own].float(), window)
        for queries, own in zip(qkv[:, :heads].split(lengths), slots, strict=True)
    ]

    shape = SimpleNamespace(heads=heads, kv_heads=kv_heads, head_dim=dim)
    attention = PagedAttention(shape, dtype, DEVICE, max_parts=8)
    metadata = BatchMetadata(StepInput.of(batch), attention.tile_tokens, max_parts=8)
    assert metadata.extent.decode_tiles == metadata.extent.singles + 4
    inputs = DeviceMetadata.within(
        torch.from_numpy(metadata.packed(metadata.extent)).to(DEVICE), metadata.extent
    )
    out = torch.full((len(qkv), heads * dim), torch.nan, dtype=dtype, device=DEVICE)
    attention.attend(inputs, qkv, *cache, window, out)
    assert_close(out, torch.cat(right))
