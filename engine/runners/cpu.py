"""The CPU back end: it hands the kernel a program once, and makes one native call for each step."""

import itertools
import mmap
from array import array
from ctypes import c_int32
from functools import partial

import numpy as np
import torch

from torchberry.engine.cache.spec import KvFormat
from torchberry.engine.kernel import binding
from torchberry.engine.kernel.binding import CAttention, CMatrix, CNorm, COp, OpKind, WeightFormat
from torchberry.engine.kernel.packing import FORMATS, pack
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.ops import Attention, Experts
from torchberry.engine.network.program import (
    AttentionOp,
    EmbedOp,
    ExpertsOp,
    LinearOp,
    LogitsOp,
    NormOp,
    Op,
    Program,
)
from torchberry.engine.network.weights import Linear, Matrix, Norm
from torchberry.engine.runners.interface import RunnerInfo
from torchberry.engine.runners.step import StepInput, StepOutput

FASTEST_FORMATS = FORMATS | {torch.bfloat16: WeightFormat.CODED_BFLOAT16}
FLOATS, FIXED_POINT = (KvFormat(size, multiple=16, scale_bytes=4) for size in (4, 2))
"""As kernel/src/cache.h lays them out."""
GATES = {"silu": OpKind.GATED_SILU, "gelu_pytorch_tanh": OpKind.GATED_GELU}
WARM_BYTES = 256 << 20
"""Of pages that are written on loading. The prefix cache will take as much before long, and in a
virtual machine the first write to a page can stop a step for a millisecond."""


def lacks(program: Program) -> str | None:
    return program.activation_outside(["silu"] if program.routers else GATES)


def bytes_per_weight(kernel: str, dtype: torch.dtype, quantize: str | None) -> float:
    coded = dtype == torch.bfloat16 and kernel != "portable"
    return 1 if quantize else 1.5 if coded else dtype.itemsize


class CpuRunner:
    def __init__(
        self,
        program: Program,
        checkpoint: Checkpoint,
        kernel: str,
        threads: int,
        quantize: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._workspace = binding.Workspace(kernel, threads)
        self._dtype = dtype or checkpoint.dtype
        self._format = WeightFormat.INT8 if quantize else FASTEST_FORMATS[self._dtype]
        self.info = RunnerInfo(
            description=f"native CPU kernel, {kernel}, {threads} thread"
            + "s" * (threads > 1)
            + f", {quantize}" * bool(quantize),
            device=torch.device("cpu"),
            weight_bytes=int(program.parameters * bytes_per_weight(kernel, self._dtype, quantize)),
            cache=program.cache_spec(
                FLOATS if self._format == WeightFormat.FLOAT32 else FIXED_POINT
            ),
            embedding_width=program.embedding_width,
            logit_width=program.logit_width,
            verifies_drafts=True,
        )
        # The kernel holds pointers into these.
        self._weights = program.load(checkpoint, self.info.device, partial(self._pack, program))
        self._rotaries = list(dict.fromkeys(filter(None, (n.rotary for n in program.attentions))))
        offsets = itertools.accumulate(self.info.cache.layer_bytes, initial=0)
        self._cache_offsets = dict(zip(program.attentions, offsets, strict=False))
        self._program = self._translate(program)
        self._replaced_scale = program.embed.replaced_scale

    def allocate(self, page_count: int) -> None:
        # Pages start on a cache line, and take no memory until they are written.
        size = page_count * self.info.cache.page_bytes
        block = np.empty(size + 64, np.uint8)
        block[: min(WARM_BYTES, self.info.weight_bytes) : mmap.PAGESIZE] = 0
        self._cache = block[-block.ctypes.data % 64 :][:size].reshape(page_count, -1)
        self._program.cache = self._cache.ctypes.data

    def run(self, step: StepInput) -> StepOutput:
        for source, target in step.copies:
            self._cache[target] = self._cache[source]
        replaced = array("i", step.embeddings)
        vectors = array("f", b"".join(step.embeddings.values()))
        if vectors:
            np.frombuffer(vectors, np.float32)[:] *= self._replaced_scale
        counts = len(step.tokens), len(step.segments), len(step.wanted), len(replaced)
        arrays = step.tokens, step.positions, step.spans, step.pages, step.wanted, replaced, vectors
        flat = binding.CStepInput(*counts, *(values.buffer_info()[0] for values in arrays))
        logits = np.empty((len(step.wanted), self._padded_logit_width), np.float32)
        self._workspace.step(self._program, flat, logits.ctypes.data)
        return StepOutput(torch.from_numpy(logits[:, : self.info.logit_width]))

    def _pack(self, program: Program, linear: Linear, matrix: Matrix) -> CMatrix:
        # A router is small, and rounding its scores would choose other experts.
        format = WeightFormat.FLOAT32 if linear in program.routers else self._format
        weight, gated = matrix.weight.to(self._dtype), bool(program.linears[linear])
        packed = pack(self._workspace, weight, matrix.bias, format, gated)
        packed.scale = linear.scale
        return packed

    def _translate(self, program: Program) -> binding.CProgram:
        ops = [self._op(op) for op in program.ops]
        self._padded_logit_width = ops[-1].matrix.outputs
        # Once the last layer's cache is written, only the rows whose logits are wanted go on.
        last = max(index for index, op in enumerate(ops) if op.kind == OpKind.ATTENTION)
        ops.insert(last + 1, COp(OpKind.KEEP_WANTED))
        rotaries = [
            binding.CRotary(each.frequencies.data_ptr(), len(each.frequencies), each.scale)
            for each in self._rotaries
        ]
        widths = [buffer.width for buffer in program.buffers]
        return binding.CProgram(
            op_count=len(ops),
            buffer_count=len(widths),
            rotary_count=len(rotaries),
            caches_floats=self.info.cache.format is FLOATS,
            ops=(COp * len(ops))(*ops),
            widths=(c_int32 * len(widths))(*widths),
            rotaries=(binding.CRotary * len(rotaries))(*rotaries),
            page_bytes=self.info.cache.page_bytes,
        )

    def _op(self, op: Op) -> COp:
        matrices = self._weights.matrices
        match op:
            case EmbedOp(table, output, scale):
                embed = COp(OpKind.EMBED, 0, output.buffer, matrices[table])
                embed.matrix.scale = scale
                return embed
            case LinearOp(weight, x, output, norm, gated, adds):
                kind = GATES[gated] if gated else OpKind.ADD if adds else OpKind.LINEAR
                return COp(kind, x.buffer, output.buffer, matrices[weight], self._norm(norm))
            case NormOp(norm, x, output):
                return COp(OpKind.NORM, x.buffer, output.buffer, norm=self._norm(norm))
            case AttentionOp(attention, qkv, output):
                layer = self._attention(attention)
                return COp(OpKind.ATTENTION, qkv.buffer, output.buffer, attention=layer)
            case ExpertsOp(experts, x, output, norm):
                parts = x.buffer, output.buffer, matrices[experts.router], self._norm(norm)
                return COp(OpKind.EXPERTS, *parts, experts=self._experts(experts))
            case LogitsOp(weight, x, norm, softcap):
                head = matrices[weight], self._norm(norm)
                return COp(OpKind.LOGITS, x.buffer, 0, *head, softcap=softcap or 0)

    def _attention(self, each: Attention) -> CAttention:
        return CAttention(
            *(each.heads, each.kv_heads, each.head_dim, each.window),
            self._rotaries.index(each.rotary) if each.rotary else -1,
            *(each.scale or 0, each.softcap or 0),
            self._cache_offsets[each],
            *map(self._norm, each.head_norms or ()),
        )

    def _experts(self, each: Experts) -> binding.CExperts:
        count, matrices = len(each.mlps), self._weights.matrices
        kinds = zip(*each.mlps, strict=True)
        gate_ups, downs = ((CMatrix * count)(*(matrices[one] for one in kind)) for kind in kinds)
        return binding.CExperts(gate_ups, downs, count, each.chosen, each.renormalizes)

    def _norm(self, norm: Norm | None) -> CNorm:
        if norm is None:
            return CNorm()
        return CNorm(self._weights.norms[norm].data_ptr(), norm.epsilon, norm.size)
