"""Walks a program in Triton kernels and cuBLAS, on the torch runner's weights and cache."""

import torch
from torch import Tensor

from torchberry.engine.devices.transfers import replace_rows
from torchberry.engine.network.recording import AttentionOp, EmbedOp, LinearOp, LogitsOp, Op
from torchberry.engine.network.weights import Linear, Norm
from torchberry.engine.runners.cuda import rowwise
from torchberry.engine.runners.cuda.attention import PagedAttention
from torchberry.engine.runners.cuda.metadata import MAX_PARTS, DeviceMetadata
from torchberry.engine.runners.plain_torch import TorchRunner
from torchberry.engine.scheduling.budget import MAX_PREFILL_TOKENS, MAX_SEQUENCES

MAX_ROWS = MAX_SEQUENCES + MAX_PREFILL_TOKENS


class CudaOps:
    """All of a step's tensors are allocated once. So graphs find them where they were, and no step
    runs out of memory halfway, with other ranks waiting for it.
    """

    def __init__(self, plain: TorchRunner) -> None:
        self._plain, program, dtype, device = plain, plain.program, plain.dtype, plain.device
        self.paged = PagedAttention(program.attentions[0], dtype, device, MAX_PARTS)

        def zeros(*sizes: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.zeros(sizes, dtype=dtype, device=device)

        self._buffers = [
            zeros(MAX_ROWS, each.width, dtype=torch.float32 if each.is_residual else dtype)
            for each in program.buffers
        ]
        linears = [op.weight for op in program.ops if isinstance(op, LinearOp)]
        self._normed = zeros(MAX_ROWS * max(each.inputs for each in linears))
        self._product = zeros(MAX_ROWS * max(each.outputs for each in linears))
        wanted = MAX_SEQUENCES if plain.rank.leads else 0
        self._head = zeros(wanted, program.logit_width)
        self.logits = zeros(wanted, program.logit_width, dtype=torch.float32)
        self.carried = zeros(MAX_SEQUENCES, dtype=torch.int64)

    def forward(self, metadata: DeviceMetadata, embeddings: dict[int, bytes]) -> None:
        rows = [buffer[: metadata.extent.rows] for buffer in self._buffers]
        ops, change = self._plain.program.ops, None
        for op, following in zip(ops, [*ops[1:], None], strict=True):
            match op:
                case EmbedOp(table, output):
                    self._embed(table, metadata, embeddings, rows[output.buffer])
                case AttentionOp(_, qkv, output):
                    self._attention(op, metadata, rows[qkv.buffer], rows[output.buffer])
                case LogitsOp(_, x):
                    self._logits(op, metadata, rows[x.buffer], change)
                case LinearOp(_, x, output):
                    change = self._linear(op, rows[x.buffer], change, rows[output.buffer])
                    if change is not None and not _norms_the_sum(op, following):
                        rows[output.buffer] += change
                        change = None

    def _embed(
        self, table: Linear, metadata: DeviceMetadata, embeddings: dict[int, bytes], out: Tensor
    ) -> None:
        if self._plain.rank.leads:
            weight = self._plain.weights.matrices[table].weight
            rowwise.embed(metadata.tokens, metadata.sources, self.carried, weight, out)
            replace_rows(out, embeddings)
        self._plain.rank.spread(out)

    def _linear(self, op: LinearOp, x: Tensor, change: Tensor | None, out: Tensor) -> Tensor | None:
        """Returns what is still to be added to `out`, if anything is."""
        x = self._norm(x, change, op.norm) if op.norm else x.to(self._plain.dtype)
        product = _rows(self._product, len(x), op.weight.outputs) if op.gated or op.adds else out
        self._multiply(op.weight, x, product)
        if op.gated:
            rowwise.gated_silu(product, out)
        return product if op.adds else None

    def _attention(
        self, op: AttentionOp, metadata: DeviceMetadata, qkv: Tensor, out: Tensor
    ) -> None:
        plain, layer = self._plain, op.attention
        gains = [plain.weights.vectors[norm] for norm in layer.head_norms or ()]
        frequencies = plain.frequencies[layer.rotary] if layer.rotary else None
        cache = plain.caches[layer]
        rowwise.rotate_and_cache(
            layer, gains, frequencies, qkv, metadata.positions, metadata.slots, *cache
        )
        self.paged.attend(metadata, qkv, *cache, layer.window, out)

    def _logits(
        self, op: LogitsOp, metadata: DeviceMetadata, x: Tensor, change: Tensor | None
    ) -> None:
        if self._plain.rank.leads and (count := metadata.extent.wanted):
            normed, last = self._norm(x, change, op.norm), _rows(self._product, count, x.shape[1])
            torch.index_select(normed, 0, metadata.wanted[:count], out=last)
            self._multiply(op.weight, last, self._head[:count])
            self.logits[:count] = self._head[:count]

    def _norm(self, x: Tensor, change: Tensor | None, norm: Norm) -> Tensor:
        """Adds the change to `x` on the way."""
        out = _rows(self._normed, *x.shape)
        rowwise.add_rms_norm(x, change, self._plain.weights.vectors[norm], norm.epsilon, out)
        return out

    def _multiply(self, linear: Linear, x: Tensor, out: Tensor) -> None:
        weight, bias = self._plain.weights.matrices[linear]
        if bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)
        if linear.is_partial:
            self._plain.rank.sum(out)


def _norms_the_sum(op: LinearOp, following: Op | None) -> bool:
    """If so, one kernel does both."""
    if not isinstance(following, LinearOp | LogitsOp):
        return False
    return following.norm is not None and following.input is op.output


def _rows(flat: Tensor, count: int, width: int) -> Tensor:
    return flat[: count * width].view(count, width)
