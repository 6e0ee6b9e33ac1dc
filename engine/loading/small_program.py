"""Small networks with random weights and the operations of a real one, to try a kernel on."""

import zlib
from dataclasses import dataclass, replace

import torch

from torchberry.engine.models import gemma2, llama
from torchberry.engine.network import recording
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.ops import (
    Attention,
    Experts,
    Mlp,
    Ops,
    Rotary,
    Rows,
)
from torchberry.engine.network.program import Program
from torchberry.engine.network.weights import Axis, Linear, Norm

ANY_ROTARY = Rotary(torch.logspace(0, -4, 32))
ANY_ATTENTION = Attention(heads=4, kv_heads=2, head_dim=64, rotary=ANY_ROTARY)
WINDOW, HIDDEN = 50, 200
NORM = Norm.of("norm", HIDDEN, 1e-6)


@dataclass(frozen=True)
class RandomCheckpoint(Checkpoint):
    """Two layers of real weights would have outliers, which hide faults behind rounding."""

    dtype: torch.dtype = torch.float32

    def read(self, name: str, *shape: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values: torch.Tensor = torch.randn(shape, generator=generator) / shape[-1] ** 0.5
        return (values + ("norm" in name)).to(self.dtype)


def small_programs(real: Program | None) -> list[Program]:
    """Each is shallow, since rounding errors grow with every layer."""
    others = {(type(op), getattr(op, "activation", None)): op for op in real.ops} if real else {}
    branches = [_Branch(op) for op in others.values() if isinstance(op, _Branching)]
    config = _config(ANY_ATTENTION, "silu")
    return [_layers(real), *(Program(llama.Decoder(config, [each])) for each in branches)]


def _layers(real: Program | None) -> Program:
    """One for each kind of attention, and one with a window."""
    attentions = (real.cached if real else None) or [ANY_ATTENTION]
    kinds = {(n.heads, n.kv_heads, n.head_dim, n.rotary, not n.head_norms): n for n in attentions}
    chosen = [_for_random_weights(each, 0) for each in kinds.values()]
    chosen.append(_for_random_weights(attentions[0], WINDOW))
    activation = next(filter(None, reversed(real.linears.values()))) if real else "silu"
    configs = [_config(each, activation) for each in chosen]
    plain = [
        replace(llama.layer(config, index, biased=["o_proj"]), attention=each)
        for index, (config, each) in enumerate(zip(configs, chosen, strict=True))
    ]
    layers: list[llama.Layer] = [*plain]
    if real is None:
        return Program(llama.Decoder(configs[0], layers))
    if real.routers:
        # Only the least of them is left out, so a near tie that rounding turns changes little.
        sizes = Axis.whole(HIDDEN), Axis.whole(100)
        mlps = tuple(Mlp.of(str(n), llama.MLP, *sizes) for n in range(8))
        router = replace(_linear("router", 8), scale=2)
        layers[0] = replace(plain[0], mlp=Experts(router, mlps, chosen=7))
    if real.has(recording.NormOp):
        last, norms = plain[-1], [replace(NORM, scale=0.5)] * 4
        mlp = llama.mlp(configs[-1], len(plain))
        layers[-1] = gemma2.PostNormLayer(last.qkv, last.attention, last.out, mlp, *norms)
    softcap = 5 if any(isinstance(op, recording.LogitsOp) and op.softcap for op in real.ops) else 0
    return Program(llama.Decoder(configs[0], layers, softcap=softcap))


_Branching = recording.RecurrentOp | recording.MultiplyOp | recording.ScaleOp


class _Branch:
    """A layer that is one operation between products."""

    def __init__(self, op: _Branching) -> None:
        if isinstance(op, recording.DeltaRuleOp):
            # A head that recalls next to nothing would have its rounding magnified by its norm.
            norm = replace(op.layer.norm, epsilon=op.layer.key_dim**-2)
            op = replace(op, layer=replace(op.layer, norm=norm))
        self._op, inputs = op, op.output if isinstance(op, recording.ScaleOp) else op.input
        self._first = _linear("first", inputs.width)
        second = op.gates if isinstance(op, recording.DeltaRuleOp) else op.output
        self._second = _linear("second", second.width)
        self._out = _linear("out", HIDDEN, op.output.width)

    def forward(self, ops: Ops[Rows], x: Rows, activation: str) -> None:
        op, y = self._op, ops.linear(self._first, x, norm=NORM)
        if isinstance(op, recording.ConvolveOp):
            y = ops.convolve(y, op.layer)
        elif isinstance(op, recording.DeltaRuleOp):
            y = ops.delta_rule(y, ops.linear(self._second, x, norm=NORM), op.layer)
        elif isinstance(op, recording.MultiplyOp):
            gates, y = y, ops.linear(self._second, x, norm=NORM)
            ops.multiply(y, gates, op.activation)
        else:
            ops.scale(y, op.factor)
        ops.linear(self._out, y, add_to=x)


def _linear(name: str, outputs: int, inputs: int = HIDDEN) -> Linear:
    return Linear.of(name, Axis.whole(outputs), Axis.whole(inputs))


def _config(attention: Attention, activation: str) -> ModelConfig:
    dim = attention.head_dim
    sizes = 100, HIDDEN, 1100, attention.heads * dim, attention.kv_heads * dim
    vocabulary, hidden, intermediate, queries, keys = map(Axis.whole, sizes)
    axes = vocabulary, hidden, intermediate, queries, keys
    return ModelConfig(0, *axes, dim, 1e-6, activation, ANY_ROTARY, tied_embeddings=False)


def _for_random_weights(real: Attention, window: int) -> Attention:
    """A model's own scale and offsets would leave scores too flat to tell by, or too sharp."""
    norms = real.head_norms and (
        replace(real.head_norms[0], offset=0),
        replace(real.head_norms[1], offset=0),
    )
    return replace(real, window=window, scale=None, head_norms=norms)
