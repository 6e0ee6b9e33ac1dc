"""Granite: Llama with constant factors on embeddings, attention scores, residuals and logits."""

from dataclasses import replace
from typing import Any

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.ops import Experts, Mlp, Network


def scaled(stated: Any, config: ModelConfig, layers: list[llama.LlamaLayer]) -> Network:
    def scaled_mlp(mlp: Mlp) -> Mlp:
        return mlp._replace(down=replace(mlp.down, scale=stated.residual_multiplier))

    layers = [
        replace(
            layer,
            attention=replace(layer.attention, scale=stated.attention_multiplier),
            out=replace(layer.out, scale=stated.residual_multiplier),
            mlp=replace(layer.mlp, mlps=tuple(map(scaled_mlp, layer.mlp.mlps)))
            if isinstance(layer.mlp, Experts)
            else scaled_mlp(layer.mlp),
        )
        for layer in layers
    ]
    return llama.Llama(config, layers, stated.embedding_multiplier, 1 / stated.logits_scaling)


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, config = checkpoint.config, ModelConfig.read(checkpoint, rank)
    biased = llama.biased_by(stated)
    layers = [llama.layer(config, index, biased=biased) for index in range(config.layer_count)]
    return scaled(stated, config, layers)
