"""The CUDA runner: `native/forward.py`'s pass in fused kernels, on the same weights and cache."""

import bisect
from dataclasses import replace
from functools import partial

import torch

from torchberry.engine.devices.transfers import replace_rows, staged
from torchberry.engine.network.weights import Linear
from torchberry.engine.runners.cuda import rowwise
from torchberry.engine.runners.cuda.attention import Attention
from torchberry.engine.runners.cuda.graphs import Work, record
from torchberry.engine.runners.cuda.metadata import (
    TILE_FIELDS,
    BatchMetadata,
    DeviceMetadata,
    Extent,
)
from torchberry.engine.runners.plain_torch import TorchRunner
from torchberry.engine.runners.step import StepInput, StepOutput
from torchberry.engine.scheduling.budget import MAX_PREFILL_TOKENS, MAX_SEQUENCES

GRAPH_ROWS = (1, 2, 4, 8, 16, 24, *range(32, 257, 16))
"""A batch of single tokens is padded to the next of these."""
MAX_ROWS = MAX_SEQUENCES + MAX_PREFILL_TOKENS
MAX_PARTS = 64
"""Of one context, for decoding. With 8 key heads that is some four programs for each SM."""
MAX_TABLE_PAGES = 1 << 22


class CudaRunner:
    """All of a step's tensors are allocated once. So graphs find them where they were, and no step
    runs out of memory halfway, with other ranks waiting for it.
    """

    def __init__(self, plain: TorchRunner) -> None:
        self._plain = plain
        shape, dtype, device = plain.shape, plain.dtype, plain.device
        self.info = replace(
            plain.info,
            description=f"Triton kernels under CUDA graphs on {device}",
            runs_ahead=True,
        )
        self._attention = Attention(shape, dtype, device, MAX_PARTS)

        def rows(width: int, count: int = MAX_ROWS, dtype: torch.dtype = dtype) -> torch.Tensor:
            return torch.zeros((count, width), dtype=dtype, device=device)

        self._activations = [
            rows(shape.hidden, dtype=torch.float32),
            rows(shape.hidden),
            rows(shape.hidden),
            rows((shape.heads + 2 * shape.kv_heads) * shape.head_dim),
            rows(shape.heads * shape.head_dim),
            rows(2 * shape.intermediate),
            rows(shape.intermediate),
        ]
        wanted = MAX_SEQUENCES * plain.rank.leads
        self._head = rows(shape.vocabulary, wanted)
        self._logits = rows(shape.vocabulary, wanted, torch.float32)
        self._carried = torch.zeros(MAX_SEQUENCES, dtype=torch.int64, device=device)
        integers = (5 + TILE_FIELDS) * (MAX_ROWS + MAX_PARTS) + MAX_TABLE_PAGES
        self._integers = torch.zeros(integers, dtype=torch.int32, device=device)
        self._replays: list[Work] = []

    @torch.inference_mode()
    def allocate(self, page_count: int) -> None:
        self._replays = []  # they hold the old cache's address
        self._plain.allocate(page_count)
        works: list[Work] = []
        for extent in map(_graph_extent, GRAPH_ROWS):
            works.append(partial(self._forward, DeviceMetadata.within(self._integers, extent), {}))
        # Recording runs each of them. With these inputs, they only write to a page not yet in use.
        self._integers.zero_()
        self._replays = record(works, self._plain.device)

    @torch.inference_mode()
    def run(self, step: StepInput) -> StepOutput:
        """Returns before the device is done."""
        self._plain.kv.copy_pages(step.copies)
        metadata = BatchMetadata(step, self._attention.tile_tokens, MAX_PARTS)
        extent, vectors = metadata.extent, step.embeddings
        graph = bisect.bisect_left(GRAPH_ROWS, extent.rows)
        replays = graph < len(GRAPH_ROWS) and extent.rows == extent.singles and not vectors
        packed = metadata.packed(_graph_extent(GRAPH_ROWS[graph]) if replays else extent)
        if len(packed) > len(self._integers):
            raise torch.OutOfMemoryError("the batch's page tables do not fit their buffer")
        self._integers[: len(packed)].copy_(staged(packed, self._plain.device), non_blocking=True)
        if step.carried:
            self._carried[: len(step.carried.token_ids)] = step.carried.token_ids
        if replays:
            self._replays[graph]()
        else:
            self._forward(DeviceMetadata.within(self._integers, extent), vectors)
        return StepOutput(self._logits[: extent.wanted])

    def _forward(self, inputs: DeviceMetadata, vectors: dict[int, bytes]) -> None:
        plain, extent = self._plain, inputs.extent
        shape, weights, rank = plain.shape, plain.weights, plain.rank
        residual, normed, change, qkv, attended, gate_up, gated = (
            tensor[: extent.rows] for tensor in self._activations
        )
        norm = partial(rowwise.add_rms_norm, residual, epsilon=shape.norm_epsilon, out=normed)
        if rank.leads:
            rowwise.embed(
                inputs.tokens, inputs.sources, self._carried, weights.embedding.weight, residual
            )
            replace_rows(residual, vectors)
        rank.spread(residual)
        last_change = None
        for layer, window, (keys, values) in zip(
            weights.layers, shape.windows, plain.kv.layers, strict=True
        ):
            norm(last_change, layer.attention_norm)
            linear(layer.qkv, normed, qkv)
            rowwise.rotate_and_cache(
                shape, layer, qkv, inputs.positions, inputs.slots, plain.frequencies, keys, values
            )
            self._attention.attend(inputs, qkv, keys, values, window, attended)
            norm(rank.sum(linear(layer.out, attended, change)), layer.mlp_norm)
            rowwise.gated_silu(linear(layer.gate_up, normed, gate_up), gated)
            last_change = rank.sum(linear(layer.down, gated, change))
        if rank.leads and (count := extent.wanted):
            norm(last_change, weights.final_norm)
            last = torch.index_select(normed, 0, inputs.wanted[:count], out=change[:count])
            self._logits[:count] = linear(weights.lm_head, last, self._head[:count])


def linear(matrix: Linear, x: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    if matrix.bias is None:
        return torch.mm(x, matrix.weight.T, out=out)
    return torch.addmm(matrix.bias, x, matrix.weight.T, out=out)


def _graph_extent(rows: int) -> Extent:
    return Extent(rows, rows, singles=rows, decode_tiles=rows + MAX_PARTS, prompt_tiles=0)
