"""Qwen 3: Llama with a norm on each query and key, and windows by layer."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig, windows_by_layer_type
from torchberry.engine.network.ops import Network
from torchberry.engine.network.weights import Norm


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, config = checkpoint.config, ModelConfig.read(checkpoint, rank)
    layers = []
    for index, window in enumerate(windows_by_layer_type(stated)):
        layer = llama.layer(config, index, window, llama.ATTENTION * stated.attention_bias)
        queries, keys = (
            Norm.of(f"model.layers.{index}.self_attn.{name}", config.head_dim, config.norm_epsilon)
            for name in ("q_norm", "k_norm")
        )
        layers.append(
            replace(layer, attention=replace(layer.attention, head_norms=(queries, keys)))
        )
    return llama.Llama(config, layers)
