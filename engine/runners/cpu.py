"""The CPU runner: one native call for each step."""

import mmap
from array import array

import numpy as np
import torch

from torchberry.engine.cache.spec import CacheSpec, KvFormat, PagedLayerSpec
from torchberry.engine.kernel import binding
from torchberry.engine.kernel.binding import WeightFormat
from torchberry.engine.kernel.packing import FORMATS, pack
from torchberry.engine.network.weights import Linear, WeightLoader
from torchberry.engine.runners.interface import RunnerInfo
from torchberry.engine.runners.step import StepInput, StepOutput

FASTEST_FORMATS = FORMATS | {torch.bfloat16: WeightFormat.CODED_BFLOAT16}
WARM_BYTES = 256 << 20
"""Of pages that are written on loading. The prefix cache will take as much before long, and in a
virtual machine the first write to a page can stop a step for a millisecond."""


def bytes_per_weight(instruction_set: str, dtype: torch.dtype, quantize: str | None) -> float:
    coded = dtype == torch.bfloat16 and instruction_set != "portable"
    return 1 if quantize else 1.5 if coded else dtype.itemsize


class CpuRunner:
    def __init__(
        self,
        loader: WeightLoader,
        instruction_set: str,
        threads: int,
        quantize: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._workspace = binding.Workspace(instruction_set, threads)
        self._shape = shape = loader.shape
        self._loader = loader
        self._dtype = dtype or loader.dtype
        self._kept: list[torch.Tensor] = []
        self._format = WeightFormat.INT8 if quantize else FASTEST_FORMATS[self._dtype]
        self._caches_floats = self._format == WeightFormat.FLOAT32
        layer = PagedLayerSpec(shape.kv_heads, shape.head_dim, shape.head_dim)
        kv_format = KvFormat(4 if self._caches_floats else 2, multiple=16, scale_bytes=4)
        self.info = RunnerInfo(
            description=f"native CPU kernel, {instruction_set}, {threads} thread"
            + "s" * (threads > 1)
            + f", {quantize}" * bool(quantize),
            device=torch.device("cpu"),
            weight_bytes=int(
                loader.parameters * bytes_per_weight(instruction_set, self._dtype, quantize)
            ),
            cache=CacheSpec((layer,) * len(shape.windows), kv_format),
            embedding_width=shape.hidden,
            logit_width=shape.vocabulary,
            verifies_drafts=True,
        )
        self._model = self._load()

    def allocate(self, page_count: int) -> None:
        # Pages start on a cache line, and take no memory until they are written.
        size = page_count * self.info.cache.page_bytes
        block = np.empty(size + 64, np.uint8)
        block[: min(WARM_BYTES, self.info.weight_bytes) : mmap.PAGESIZE] = 0
        self._cache = block[-block.ctypes.data % 64 :][:size].reshape(page_count, -1)
        self._model.cache = self._cache.ctypes.data

    def run(self, step: StepInput) -> StepOutput:
        for source, target in step.copies:
            self._cache[target] = self._cache[source]
        replaced, vectors = (
            array("i", step.embeddings),
            array("f", b"".join(step.embeddings.values())),
        )
        logits = np.empty((len(step.wanted), self._model.lm_head.outputs), np.float32)
        counts = len(step.tokens), len(step.segments), len(step.wanted), len(replaced)
        arrays = step.tokens, step.positions, step.spans, step.pages, step.wanted, replaced, vectors
        addresses = [values.buffer_info()[0] for values in arrays]
        self._workspace.step(
            self._model, binding.CStepInput(*counts, *addresses), logits.ctypes.data
        )
        return StepOutput(torch.from_numpy(logits[:, : self._shape.vocabulary]))

    def _load(self) -> binding.Model:
        shape = self._shape
        weights = self._loader.load(self._pack, self.info.device)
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
            caches_floats=self._caches_floats,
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
        return pack(
            self._workspace, matrix.weight.to(self._dtype), matrix.bias, self._format, gated
        )

    def _floats(self, tensor: torch.Tensor | None) -> int | None:
        """Keeps alive what the kernel holds a pointer into."""
        if tensor is None:
            return None
        self._kept.append(tensor.float().contiguous())
        return self._kept[-1].data_ptr()
