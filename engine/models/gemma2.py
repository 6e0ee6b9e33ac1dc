"""Gemma 2: Llama with a norm after attention and after the MLP too, and softly capped scores."""

from dataclasses import dataclass, replace
from typing import Any

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig, windows_by_layer_type
from torchberry.engine.network.ops import (
    Attention,
    Mlp,
    Network,
    Ops,
    Rows,
    Unsupported,
)
from torchberry.engine.network.weights import Linear, Norm


@dataclass(frozen=True)
class PostNormLayer:
    qkv: Linear
    attention: Attention
    out: Linear
    mlp: Mlp
    after_attention: Norm
    after_mlp: Norm
    before_attention: Norm | None = None
    before_mlp: Norm | None = None

    def forward(self, ops: Ops[Rows], x: Rows, activation: str) -> None:
        qkv = ops.linear(self.qkv, x, norm=self.before_attention)
        attended = ops.linear(self.out, ops.attention(qkv, self.attention))
        ops.norm(self.after_attention, attended, add_to=x)
        ops.norm(self.after_mlp, self.feed_forward(ops, x, activation), add_to=x)

    def feed_forward(self, ops: Ops[Rows], x: Rows, activation: str) -> Rows:
        inner = ops.linear(self.mlp.gate_up, x, norm=self.before_mlp, gated=activation)
        return ops.linear(self.mlp.down, inner)


def read_config(checkpoint: Checkpoint, rank: Rank, kind: str | None = None) -> ModelConfig:
    if (stated := checkpoint.config).use_bidirectional_attention:
        raise Unsupported("attention that is not causal")
    activation = stated.hidden_activation
    return ModelConfig.read(checkpoint, rank, kind=kind, activation=activation, norm_offset=1)


def layer(stated: Any, config: ModelConfig, index: int, **attention: Any) -> PostNormLayer:
    window = windows_by_layer_type(stated)[index]
    plain = llama.layer(config, index, window, llama.ATTENTION * stated.attention_bias)
    places = "post_attention", "post_feedforward", "input", "pre_feedforward"
    norms = (config.norm(f"model.layers.{index}.{place}_layernorm") for place in places)
    own = replace(plain.attention, **attention)
    return PostNormLayer(plain.qkv, own, plain.out, llama.mlp(config, index), *norms)


def decoder(stated: Any, config: ModelConfig, layers: list[PostNormLayer]) -> Network:
    scales = config.hidden.size**0.5, 1.0
    return llama.Decoder(config, layers, scales=scales, softcap=stated.final_logit_softcapping)


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, config = checkpoint.config, read_config(checkpoint, rank)
    own = {"scale": stated.query_pre_attn_scalar**-0.5, "softcap": stated.attn_logit_softcapping}
    layers = [layer(stated, config, index, **own) for index in range(config.layer_count)]
    return decoder(stated, config, layers)
