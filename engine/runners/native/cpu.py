"""The CPU runner: one native call for each step."""

from array import array

import numpy as np
import torch

from engine.runners.interface import Traits
from engine.runners.memory import spare_memory
from engine.runners.native import binding
from engine.runners.native.architecture import Architecture
from engine.runners.native.panels import PANEL, Panels, untouched
from engine.runners.native.weights import Checkpoint, Linear
from engine.scheduling.batch import PAGE_SIZE, Segment


class CpuRunner:
    def __init__(
        self,
        shape: Architecture,
        checkpoint: Checkpoint,
        instruction_set: str,
        threads: int,
        quantize: str | None = None,
    ) -> None:
        self._workspace = binding.Workspace(instruction_set, threads)
        self._shape = shape
        self._checkpoint = checkpoint
        self._panels = Panels(checkpoint.dtype)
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
            checks_guesses=True,
        )
        spare_memory(self.traits.device, self.traits.weight_bytes)
        self._model = self._load()

    def allocate(self, page_count: int) -> None:
        self._cache = untouched(page_count * self.traits.page_bytes).view(page_count, -1)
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
            wanted.extend(range(len(tokens) - segment.wants_logits, len(tokens)))
        logits = np.empty((len(wanted), self._model.lm_head.outputs), np.float32)
        addresses = [values.buffer_info()[0] for values in arrays] + [vectors.buffer_info()[0]]
        call = binding.Batch(len(tokens), len(batch), len(wanted), *addresses, logits.ctypes.data)
        self._workspace.step(self._model, call)
        return torch.from_numpy(logits[:, : self._shape.vocabulary])

    def _load(self) -> binding.Model:
        shape = self._shape
        weights = self._checkpoint.load(self._pack, self.traits.device)
        layers = [
            binding.Layer(
                *map(
                    self._panels.floats,
                    (layer.attention_norm, layer.mlp_norm, layer.query_norm, layer.key_norm),
                ),
                *(layer.qkv, layer.out, layer.gate_up, layer.down, window),
            )
            for layer, window in zip(weights.layers, shape.windows, strict=True)
        ]
        return binding.Model(
            precision=self._panels.precision,
            hidden=shape.hidden,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            layer_count=len(layers),
            norm_epsilon=shape.norm_epsilon,
            rotary_scale=shape.rotary_scale,
            frequencies=self._panels.floats(shape.frequencies),
            final_norm=self._panels.floats(weights.final_norm),
            layers=(binding.Layer * len(layers))(*layers),
            embedding=weights.embedding,
            lm_head=weights.lm_head,
        )

    def _pack(self, matrix: Linear, gated: bool) -> binding.Matrix:
        return self._panels.pack(matrix.weight, matrix.bias, gated)
