"""Llama, and so SmolLM and SmolLM2. Families that differ from it in a part build on it."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

from torchberry.engine.devices.rank import Rank
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.ops import Attention, Experts, Mlp, Network, Ops, Rows
from torchberry.engine.network.weights import Axis, Linear, Norm

QKV = ("q_proj", "k_proj", "v_proj")
ATTENTION, MLP = (*QKV, "o_proj"), ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class LlamaLayer:
    attention_norm: Norm
    qkv: Linear
    attention: Attention
    out: Linear
    mlp_norm: Norm
    mlp: Mlp | Experts


class Llama:
    def __init__(
        self,
        config: ModelConfig,
        layers: list[LlamaLayer],
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        self.embedding_scale = embedding_scale
        self.layers, self.activation = layers, config.activation
        self.embedding, self.lm_head = embeddings(config)
        norm = Norm.of("model.norm", config.hidden.size, config.norm_epsilon)
        self.norm = replace(norm, scale=logit_scale)

    def forward(self, ops: Ops[Rows]) -> Rows:
        x = ops.embed(self.embedding, self.embedding_scale, replaced_scale=self.embedding_scale)
        for layer in self.layers:
            qkv = ops.linear(layer.qkv, x, norm=layer.attention_norm)
            ops.linear(layer.out, ops.attention(qkv, layer.attention), add_to=x)
            if isinstance(layer.mlp, Experts):
                ops.experts(layer.mlp, x, norm=layer.mlp_norm, gated=self.activation, add_to=x)
            else:
                inner = ops.linear(layer.mlp.gate_up, x, norm=layer.mlp_norm, gated=self.activation)
                ops.linear(layer.mlp.down, inner, add_to=x)
        return ops.logits(self.lm_head, x, norm=self.norm)


def embeddings(config: ModelConfig) -> tuple[Linear, Linear]:
    """Of the input, and of the output."""
    embedding = Linear.of("model.embed_tokens", config.vocabulary, config.hidden)
    own_head = Linear.of("lm_head", config.vocabulary, config.hidden)
    return embedding, embedding if config.tied_embeddings else own_head


def mlp(config: ModelConfig, index: int, biased: Container[str] = ()) -> Mlp:
    return Mlp.of(f"model.layers.{index}.mlp", MLP, config.hidden, config.intermediate, biased)


def layer(
    config: ModelConfig, index: int, window: int = 0, biased: Container[str] = ()
) -> LlamaLayer:
    """`biased` names the projections that have a bias."""
    prefix, hidden = f"model.layers.{index}", config.hidden

    def projection(name: str, outputs: Axis, inputs: Axis = hidden) -> Linear:
        return Linear.of(f"{prefix}.self_attn.{name}", outputs, inputs, name in biased)

    heads, kv_heads = (len(axis.own) // config.head_dim for axis in (config.queries, config.keys))
    return LlamaLayer(
        attention_norm=Norm.of(f"{prefix}.input_layernorm", hidden.size, config.norm_epsilon),
        qkv=Linear.fused(*map(projection, QKV, (config.queries, config.keys, config.keys))),
        attention=Attention(heads, kv_heads, config.head_dim, config.rotary, window),
        out=projection("o_proj", hidden, config.queries),
        mlp_norm=Norm.of(f"{prefix}.post_attention_layernorm", hidden.size, config.norm_epsilon),
        mlp=mlp(config, index, biased),
    )


def biased_by(stated: Any) -> Container[str]:
    """The projections that have a bias, for a config with `attention_bias` and `mlp_bias`."""
    return ATTENTION * bool(stated.attention_bias) + MLP * bool(stated.mlp_bias)


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    config, biased = ModelConfig.read(checkpoint, rank), biased_by(checkpoint.config)
    return Llama(config, [layer(config, i, biased=biased) for i in range(config.layer_count)])
