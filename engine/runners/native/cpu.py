"""The CPU runner: packs the weights for the kernel, and makes one native call for each step."""

import weakref
from array import array

import numpy as np
import torch
from torch.nn import functional

from engine.runners.interface import Traits
from engine.runners.memory import spare_memory
from engine.runners.native import binding
from engine.runners.native.architecture import Architecture
from engine.runners.native.weights import Checkpoint, Linear
from engine.scheduling.batch import PAGE_SIZE, Segment

PANEL = 16
PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)
ARENA_BYTES = 256 << 20


class CpuRunner:
    def __init__(
        self, shape: Architecture, checkpoint: Checkpoint, instruction_set: str, threads: int
    ) -> None:
        kernel = binding.library()
        assert kernel is not None
        self._step = kernel.step
        self._instruction_set = binding.instruction_sets().index(instruction_set)
        self._workspace = kernel.open_workspace(threads)
        # Not at exit: the engine's thread may be in the middle of a step then.
        weakref.finalize(self, kernel.close_workspace, self._workspace).atexit = False
        self._shape = shape
        self._checkpoint = checkpoint
        self._kept: list[object] = []  # all that the kernel holds pointers into
        self._arena = torch.empty(0, dtype=torch.uint8)
        head = 2 * PAGE_SIZE * (shape.head_dim + -shape.head_dim % PANEL)
        size = checkpoint.dtype.itemsize
        self.traits = Traits(
            description=f"native CPU kernel, {instruction_set}, {threads} thread"
            + "s" * (threads > 1),
            device=torch.device("cpu"),
            weight_bytes=checkpoint.parameters * size,
            page_bytes=len(shape.windows) * shape.kv_heads * head * size,
            embedding_width=shape.hidden,
            logit_width=shape.vocabulary,
        )
        spare_memory(self.traits.device, self.traits.weight_bytes)
        self._model = self._load()

    def allocate(self, page_count: int) -> None:
        self._cache = _untouched(page_count * self.traits.page_bytes).view(page_count, -1)
        self._model.cache = self._cache.data_ptr()

    def copy_page(self, source: int, target: int) -> None:
        self._cache[target] = self._cache[source]

    def run(self, batch: list[Segment]) -> torch.Tensor:
        tokens, positions, pages, wanted, segments = arrays = [array("i") for _ in range(5)]
        vectors = array("f")
        for segment in batch:
            first_row = len(tokens)
            segments.extend((len(segment), segment.past, len(pages)))
            tokens.extend(segment.tokens)
            positions.extend(segment.positions)
            pages.extend(segment.pages)
            for row, vector in segment.embeddings.items():
                tokens[first_row + row] = ~len(vectors)
                vectors.frombytes(vector)
            if segment.wants_logits:
                wanted.append(len(tokens) - 1)
        logits = np.empty((len(wanted), self._model.lm_head.outputs), np.float32)
        addresses = [values.buffer_info()[0] for values in arrays] + [vectors.buffer_info()[0]]
        call = binding.Batch(len(tokens), len(batch), len(wanted), *addresses, logits.ctypes.data)
        self._step(self._instruction_set, self._model, call, self._workspace)
        return torch.from_numpy(logits[:, : self._shape.vocabulary])

    def _load(self) -> binding.Model:
        shape = self._shape
        weights = self._checkpoint.load(self._pack, self.traits.device)
        layers = [
            binding.Layer(
                *map(
                    self._floats,
                    (layer.attention_norm, layer.mlp_norm, layer.query_norm, layer.key_norm),
                ),
                *(layer.qkv, layer.out, layer.gate_up, layer.down, window),
            )
            for layer, window in zip(weights.layers, shape.windows, strict=True)
        ]
        return binding.Model(
            precision=PRECISIONS.index(self._checkpoint.dtype),
            hidden=shape.hidden,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            layer_count=len(layers),
            norm_epsilon=shape.norm_epsilon,
            rotary_scale=shape.rotary_scale,
            frequencies=self._floats(shape.frequencies),
            final_norm=self._floats(weights.final_norm),
            layers=(binding.Layer * len(layers))(*layers),
            embedding=weights.embedding,
            lm_head=weights.lm_head,
        )

    def _pack(self, matrix: Linear, gated: bool) -> binding.Matrix:
        """Lays a matrix out as [panel][input][16 outputs]."""
        dtype = self._checkpoint.dtype
        rows = _in_pairs_of_panels(matrix.weight.to(dtype), gated)
        outputs, inputs = rows.shape
        # bfloat16 columns j and j + 8 share a word: see `widen` in kernel/lanes.h.
        halves = 2 if dtype == torch.bfloat16 else 1
        ordered = rows.view(-1, halves, PANEL // halves, inputs).permute(0, 3, 2, 1)
        panels = self._reserve(rows.nbytes).view(dtype).view(ordered.shape).copy_(ordered)
        bias = None if matrix.bias is None else _in_pairs_of_panels(matrix.bias[:, None], gated)
        return binding.Matrix(panels.data_ptr(), self._floats(bias), outputs, inputs)

    def _reserve(self, size: int) -> torch.Tensor:
        """Matrices lie end to end in large blocks, which the system backs with huge pages."""
        if len(self._arena) < size:
            self._arena = _untouched(max(size, ARENA_BYTES))
            self._kept.append(self._arena)
        reserved, self._arena = self._arena[:size], self._arena[size:]
        return reserved

    def _floats(self, tensor: torch.Tensor | None) -> int | None:
        if tensor is None:
            return None
        floats = tensor.float().contiguous()
        self._kept.append(floats)
        return floats.data_ptr()


def _in_pairs_of_panels(rows: torch.Tensor, gated: bool) -> torch.Tensor:
    """Pads the rows to whole pairs. A gated pair is a panel of gates and its panel of ups."""
    if not gated:
        missing = -len(rows) % (2 * PANEL)
        return functional.pad(rows, (0, 0, 0, missing)) if missing else rows
    halves = rows.view(2, -1, rows.shape[1])
    halves = functional.pad(halves, (0, 0, 0, -halves.shape[1] % PANEL))
    return halves.view(2, -1, PANEL, rows.shape[1]).transpose(0, 1).flatten(0, 2)


def _untouched(size: int) -> torch.Tensor:
    """Bytes that start on a cache line, and take no memory until they are written."""
    block = np.empty(size + 64, np.uint8)
    return torch.from_numpy(block[-block.ctypes.data % 64 :][:size])
