"""Gemma 2: Llama with a norm after attention and after the MLP too, and softly capped scores."""

from dataclasses import replace
from typing import Any, NamedTuple

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig, windows_by_layer_type
from torchberry.engine.network.ops import Attention, Mlp, Network, Ops, Rows, Unsupported
from torchberry.engine.network.weights import Linear, Norm


class PostNormLayer(NamedTuple):
    qkv: Linear
    attention: Attention
    out: Linear
    mlp: Mlp
    after_attention: Norm
    after_mlp: Norm
    before_attention: Norm | None = None
    before_mlp: Norm | None = None


class PostNormNetwork:
    def __init__(
        self,
        config: ModelConfig,
        layers: list[PostNormLayer],
        norm: Norm,
        embedding_scale: float = 1.0,
        softcap: float | None = None,
    ) -> None:
        self.layers, self.norm, self.activation = layers, norm, config.activation
        self.embedding, self.lm_head = llama.embeddings(config)
        self.embedding_scale, self.softcap = embedding_scale, softcap

    def forward(self, ops: Ops[Rows]) -> Rows:
        x = ops.embed(self.embedding, self.embedding_scale)
        for layer in self.layers:
            qkv = ops.linear(layer.qkv, x, norm=layer.before_attention)
            attended = ops.linear(layer.out, ops.attention(qkv, layer.attention))
            ops.norm(layer.after_attention, attended, add_to=x)
            inner = ops.linear(layer.mlp.gate_up, x, norm=layer.before_mlp, gated=self.activation)
            ops.norm(layer.after_mlp, ops.linear(layer.mlp.down, inner), add_to=x)
        return ops.logits(self.lm_head, x, norm=self.norm, softcap=self.softcap)


def norm(config: ModelConfig, name: str, size: int | None = None) -> Norm:
    return replace(Norm.of(name, size or config.hidden.size, config.norm_epsilon), offset=1)


def layer(stated: Any, config: ModelConfig, index: int, **attention: Any) -> PostNormLayer:
    if stated.use_bidirectional_attention:
        raise Unsupported("attention that is not causal")
    window = windows_by_layer_type(stated)[index]
    plain = llama.layer(config, index, window, llama.ATTENTION * stated.attention_bias)
    own = replace(plain.attention, scale=stated.query_pre_attn_scalar**-0.5, **attention)
    places = "post_attention", "post_feedforward", "input", "pre_feedforward"
    norms = (norm(config, f"model.layers.{index}.{place}_layernorm") for place in places)
    return PostNormLayer(plain.qkv, own, plain.out, llama.mlp(config, index), *norms)


def network(stated: Any, config: ModelConfig, layers: list[PostNormLayer]) -> Network:
    scale, softcap = config.hidden.size**0.5, stated.final_logit_softcapping
    return PostNormNetwork(config, layers, norm(config, "model.norm"), scale, softcap)


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated = checkpoint.config
    config = ModelConfig.read(checkpoint, rank, activation=stated.hidden_activation)
    softcap = stated.attn_logit_softcapping
    layers = [layer(stated, config, index, softcap=softcap) for index in range(config.layer_count)]
    return network(stated, config, layers)
