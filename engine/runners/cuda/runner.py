"""The CUDA back end: it uploads a step's metadata, and replays a graph where it has one."""

import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from torchberry.engine.cache.spec import Capacity
from torchberry.engine.devices.transfers import staged
from torchberry.engine.runners.cuda.metadata import (
    MAX_PARTS,
    TILE_FIELDS,
    BatchMetadata,
    DeviceMetadata,
    Extent,
)
from torchberry.engine.runners.cuda.ops import MAX_ROWS, CudaOps
from torchberry.engine.runners.plain_torch import TorchRunner
from torchberry.engine.runners.step import StepInput, StepOutput

GRAPH_ROWS = (1, 2, 4, 8, 16, 24, *range(32, 257, 16))
"""A batch of single tokens is padded to the next of these."""
MAX_TABLE_PAGES = 1 << 22

Work = Callable[[], None]


class CudaRunner:
    def __init__(self, plain: TorchRunner) -> None:
        self._plain, self._ops = plain, CudaOps(plain)
        plain.info = replace(plain.info, cache=plain.info.cache.without_windows())
        description = f"Triton kernels under CUDA graphs on {plain.device}"
        self.info = replace(plain.info, description=description, runs_ahead=True)
        integers = (5 + TILE_FIELDS) * (MAX_ROWS + MAX_PARTS) + MAX_TABLE_PAGES
        self._integers = torch.zeros(integers, dtype=torch.int32, device=plain.device)
        self._replays: list[Work] = []

    @torch.inference_mode()
    def allocate(self, capacity: Capacity) -> None:
        self._replays = []  # they hold the old cache's address
        self._plain.allocate(capacity)
        works: list[Work] = [
            partial(self._ops.forward, DeviceMetadata.within(self._integers, extent), {})
            for extent in map(_graph_extent, GRAPH_ROWS)
        ]
        # Capturing runs each of them. With these inputs, they only write to a page not yet in use.
        self._integers.zero_()
        self._replays = _capture(works, self._plain.device)

    @torch.inference_mode()
    def run(self, step: StepInput) -> StepOutput:
        """Returns before the device is done."""
        self._plain.kv.copy(step.copies)
        metadata = BatchMetadata(step, self._ops.paged.tile_tokens, MAX_PARTS)
        extent = metadata.extent
        graph = bisect.bisect_left(GRAPH_ROWS, extent.rows)
        replays = graph < len(GRAPH_ROWS) and extent.rows == extent.singles and not step.embeddings
        packed = metadata.packed(_graph_extent(GRAPH_ROWS[graph]) if replays else extent)
        if len(packed) > len(self._integers):
            raise torch.OutOfMemoryError("the batch's page tables do not fit their buffer")
        self._integers[: len(packed)].copy_(staged(packed, self._plain.device), non_blocking=True)
        if step.carried:
            self._ops.carried[: len(step.carried.token_ids)] = step.carried.token_ids
        if replays:
            self._replays[graph]()
        else:
            self._ops.forward(DeviceMetadata.within(self._integers, extent), step.embeddings)
        return StepOutput(self._ops.logits[: extent.wanted])


def _graph_extent(rows: int) -> Extent:
    return Extent(rows, rows, singles=rows, decode_tiles=rows + MAX_PARTS, prompt_tiles=0)


def _capture(works: list[Work], device: torch.device) -> list[Work]:
    """Each must take its inputs from fixed addresses. Off a GPU, a replay is another call."""
    if device.type != "cuda":
        return works
    stream, pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
    torch.cuda.synchronize(device)
    replays: list[Work] = []
    for work in works:
        # Triton compiles, and cuBLAS and NCCL allocate, on first use, which no capture allows.
        with torch.cuda.stream(stream):
            work()
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
        replays.append(graph.replay)
    torch.cuda.synchronize(device)
    return replays
