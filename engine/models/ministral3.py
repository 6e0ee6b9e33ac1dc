"""Ministral 3: Mistral with queries that grow once a context is longer than it was trained on."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.ops import (
    Network,
)


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, config = checkpoint.config, ModelConfig.read(checkpoint, rank)
    rotary, layers = stated.rope_parameters, []
    growth = rotary["llama_4_scaling_beta"], rotary["original_max_position_embeddings"]
    for index in range(config.layer_count):
        layer = llama.layer(config, index, stated.sliding_window or 0)
        layers.append(replace(layer, attention=replace(layer.attention, query_growth=growth)))
    return llama.Decoder(config, layers)
