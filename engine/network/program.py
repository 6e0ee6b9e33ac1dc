"""A network's forward pass, recorded once as a list of operations on numbered buffers.

The list says which weights to load and what the cache holds, and the fast back ends walk it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from torchberry.engine.cache.spec import CacheSpec, KvFormat, PagedLayerSpec
from torchberry.engine.network.checkpoint import Checkpoint, report_progress
from torchberry.engine.network.ops import Attention, Experts, Network
from torchberry.engine.network.weights import Block, Linear, Matrix, Norm

M = TypeVar("M")


@dataclass(eq=False)
class Value:
    """What an operation gives. Values that are never needed at once share a buffer."""

    width: int
    is_residual: bool = False
    buffer: int = -1


@dataclass(frozen=True)
class EmbedOp:
    weight: Linear
    output: Value
    scale: float
    replaced_scale: float


@dataclass(frozen=True)
class LinearOp:
    weight: Linear
    input: Value
    output: Value
    norm: Norm | None
    gated: str | None
    adds: bool


@dataclass(frozen=True)
class NormOp:
    norm: Norm
    input: Value
    output: Value


@dataclass(frozen=True)
class AttentionOp:
    attention: Attention
    input: Value
    output: Value


@dataclass(frozen=True)
class ExpertsOp:
    experts: Experts
    input: Value
    output: Value
    norm: Norm
    gated: str


@dataclass(frozen=True)
class LogitsOp:
    weight: Linear
    input: Value
    norm: Norm
    softcap: float | None


Op = EmbedOp | LinearOp | NormOp | AttentionOp | ExpertsOp | LogitsOp


@dataclass(frozen=True)
class Weights(Generic[M]):
    matrices: dict[Linear, M]
    """In their back end's form."""
    norms: dict[Norm, torch.Tensor]
    """In float32."""


class _Recorder:
    def __init__(self) -> None:
        self.ops: list[Op] = []

    def embed(self, table: Linear, scale: float = 1.0, replaced_scale: float = 1.0) -> Value:
        output = Value(table.inputs, is_residual=True)
        self.ops.append(EmbedOp(table, output, scale, replaced_scale))
        return output

    def linear(
        self,
        weight: Linear,
        x: Value,
        *,
        norm: Norm | None = None,
        gated: str | None = None,
        add_to: Value | None = None,
    ) -> Value:
        output = add_to or Value(weight.outputs // 2 if gated else weight.outputs)
        self.ops.append(LinearOp(weight, x, output, norm, gated, adds=add_to is not None))
        return output

    def norm(self, norm: Norm, x: Value, *, add_to: Value) -> None:
        self.ops.append(NormOp(norm, x, add_to))

    def attention(self, qkv: Value, attention: Attention) -> Value:
        output = Value(attention.heads * attention.head_dim)
        self.ops.append(AttentionOp(attention, qkv, output))
        return output

    def experts(self, experts: Experts, x: Value, *, norm: Norm, gated: str, add_to: Value) -> None:
        self.ops.append(ExpertsOp(experts, x, add_to, norm, gated))

    def logits(
        self, weight: Linear, x: Value, *, norm: Norm, softcap: float | None = None
    ) -> Value:
        self.ops.append(LogitsOp(weight, x, norm, softcap))
        return Value(weight.outputs)


class Program:
    def __init__(self, network: Network) -> None:
        self.network, recorder = network, _Recorder()
        self.logit_width = network.forward(recorder).width
        self.ops = recorder.ops
        self.embed = next(op for op in self.ops if isinstance(op, EmbedOp))
        self.embedding_width = self.embed.output.width
        self.attentions = [op.attention for op in self.ops if isinstance(op, AttentionOp)]
        """In the order of their layers in the cache."""
        self.buffers = _assign_buffers(self.ops)
        """For each, the first value that it holds. The others are like it."""
        self.norms = list(dict.fromkeys(_norms(self.ops)))
        self.linears = dict(_linears(self.ops))
        """With the activation that gates each."""
        self.routers = {op.experts.router for op in self.ops if isinstance(op, ExpertsOp)}

    @property
    def blocks(self) -> list[Block]:
        matrices = [block for each in self.linears for block in each.weights + each.biases]
        return matrices + [norm.weight for norm in self.norms]

    @property
    def parameters(self) -> int:
        return sum(math.prod(len(axis.own) for axis in block.axes) for block in self.blocks)

    def cache_spec(self, format: KvFormat) -> CacheSpec:
        layers = (PagedLayerSpec(n.kv_heads, n.head_dim, n.head_dim) for n in self.attentions)
        return CacheSpec(tuple(layers), format)

    @property
    def has_post_norms(self) -> bool:
        return any(isinstance(op, NormOp) for op in self.ops)

    def activation_outside(self, known: Container[str]) -> str | None:
        unknown = (name for name in self.linears.values() if name and name not in known)
        return next((f"the {name} activation" for name in unknown), None)

    def check_against(self, checkpoint: Checkpoint) -> None:
        """That the stored tensors are exactly those that it reads. It needs only their headers."""
        for block in self.blocks:
            checkpoint.check(block.name, block.stored_shape)
        used = {checkpoint.stored_name(block.name) for block in self.blocks}
        checkpoint.refuse_unused(checkpoint.tensors.keys() - used)

    def load(
        self, checkpoint: Checkpoint, device: torch.device, keep: Callable[[Linear, Matrix], M]
    ) -> Weights[M]:
        """`keep` turns each into the back end's form as it is read."""
        matrices = {}
        for linear in self.linears:
            matrices[linear] = keep(linear, linear.read(checkpoint))
            if checkpoint.tensors:  # a made-up one has none, and is no part of the model's loading
                report_progress(len(matrices), len(self.linears))
        norms = {norm: norm.read(checkpoint).to(device) for norm in self.norms}
        return Weights(matrices, norms)


def _linears(ops: list[Op]) -> Iterator[tuple[Linear, str | None]]:
    for op in ops:
        if isinstance(op, ExpertsOp):
            yield op.experts.router, None
            for gate_up, down in op.experts.mlps:
                yield from ((gate_up, op.gated), (down, None))
        elif not isinstance(op, NormOp | AttentionOp):
            yield op.weight, op.gated if isinstance(op, LinearOp) else None


def _norms(ops: list[Op]) -> Iterator[Norm]:
    for op in ops:
        if isinstance(op, AttentionOp):
            yield from op.attention.head_norms or ()
        elif not isinstance(op, EmbedOp) and op.norm:
            yield op.norm


def _values(op: Op) -> set[Value]:
    if isinstance(op, EmbedOp):
        return {op.output}
    return {op.input} if isinstance(op, LogitsOp) else {op.input, op.output}


def _assign_buffers(ops: list[Op]) -> list[Value]:
    last_use = {value: op for op in ops for value in _values(op)}
    buffers: list[Value] = []
    free: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for op in ops:
        if not isinstance(op, LogitsOp) and (new := op.output).buffer < 0:
            if alike := free[new.width, new.is_residual]:
                new.buffer = alike.pop()
            else:
                new.buffer = len(buffers)
                buffers.append(new)
        for value in _values(op):
            if last_use[value] is op:
                free[value.width, value.is_residual].append(value.buffer)
    return buffers
