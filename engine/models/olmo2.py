"""OLMo 2: its norms come after attention and the MLP, and one spans all queries, and all keys."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.models.gemma2 import PostNormLayer, PostNormNetwork
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.ops import Network, Unsupported
from torchberry.engine.network.weights import Norm


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, config = checkpoint.config, ModelConfig.read(checkpoint, rank)
    if len(config.queries.own) < config.queries.size:
        raise Unsupported("a norm over heads that are on several GPUs")

    def norm(name: str, size: int = config.hidden.size) -> Norm:
        return Norm.of(f"model.{name}", size, config.norm_epsilon)

    layers = []
    for index in range(config.layer_count):
        plain = llama.layer(config, index, biased=llama.ATTENTION * stated.attention_bias)
        queries = norm(f"layers.{index}.self_attn.q_norm", config.queries.size)
        keys = norm(f"layers.{index}.self_attn.k_norm", config.keys.size)
        attention = replace(plain.attention, head_norms=(queries, keys))
        after = (norm(f"layers.{index}.post_{of}_layernorm") for of in ("attention", "feedforward"))
        layers.append(
            PostNormLayer(plain.qkv, attention, plain.out, llama.mlp(config, index), *after)
        )
    return PostNormNetwork(config, layers, norm("norm"))
