"""A forward pass as data: each call of `Ops` becomes one operation on values."""

import itertools
from dataclasses import dataclass

from torchberry.engine.network.ops import Attention, Convolution, DeltaRule, Experts
from torchberry.engine.network.weights import Linear, Norm, Vector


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
class ZerosOp:
    output: Value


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
class MultiplyOp:
    input: Value
    output: Value
    activation: str


@dataclass(frozen=True)
class ScaleOp:
    factor: Vector
    output: Value


@dataclass(frozen=True)
class AttentionOp:
    attention: Attention
    input: Value
    output: Value


@dataclass(frozen=True)
class ConvolveOp:
    layer: Convolution
    input: Value
    output: Value


@dataclass(frozen=True)
class DeltaRuleOp:
    layer: DeltaRule
    input: Value
    gates: Value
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


RecurrentOp = ConvolveOp | DeltaRuleOp
RowwiseOp = EmbedOp | ZerosOp | NormOp | MultiplyOp | ScaleOp
Op = RowwiseOp | LinearOp | AttentionOp | RecurrentOp | ExpertsOp | LogitsOp


class Recorder:
    def __init__(self) -> None:
        self.ops: list[Op] = []

    def embed(self, table: Linear, scale: float = 1.0, replaced_scale: float = 1.0) -> Value:
        output = Value(table.inputs, is_residual=True)
        self.ops.append(EmbedOp(table, output, scale, replaced_scale))
        return output

    def zeros(self, width: int) -> Value:
        self.ops.append(ZerosOp(output := Value(width, is_residual=True)))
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

    def multiply(self, x: Value, gates: Value, activation: str) -> None:
        self.ops.append(MultiplyOp(gates, x, activation))

    def scale(self, x: Value, factor: Vector) -> None:
        self.ops.append(ScaleOp(factor, x))

    def attention(self, qkv: Value, attention: Attention) -> Value:
        output = Value(attention.heads * attention.head_dim)
        self.ops.append(AttentionOp(attention, qkv, output))
        return output

    def convolve(self, x: Value, convolution: Convolution) -> Value:
        self.ops.append(ConvolveOp(convolution, x, output := Value(x.width)))
        return output

    def delta_rule(self, qkv: Value, gates: Value, rule: DeltaRule) -> Value:
        output = Value(rule.value_heads * rule.value_dim)
        self.ops.append(DeltaRuleOp(rule, qkv, gates, output))
        return output

    def experts(self, experts: Experts, x: Value, *, norm: Norm, gated: str, add_to: Value) -> None:
        self.ops.append(ExpertsOp(experts, x, add_to, norm, gated))

    def logits(
        self, weight: Linear, x: Value, *, norm: Norm, softcap: float | None = None
    ) -> Value:
        self.ops.append(LogitsOp(weight, x, norm, softcap))
        return Value(weight.outputs)


def fused_runs(ops: list[Op]) -> list[list[Op]]:
    """In a run, each operation adds to the rows that the next one norms. One kernel can do both."""
    runs = [ops[:1]]
    for last, op in itertools.pairwise(ops):
        adds = isinstance(last, ExpertsOp) or (isinstance(last, LinearOp) and last.adds)
        normed = op.input if isinstance(op, LinearOp | ExpertsOp) and op.norm else None
        if adds and not isinstance(last, LogitsOp) and normed is last.output:
            runs[-1].append(op)
        else:
            runs.append([op])
    return runs
