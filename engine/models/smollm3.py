"""SmolLM3: Llama with no rotary embedding in some layers, and windows by layer."""

from dataclasses import replace

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig, windows_by_layer_type
from torchberry.engine.network.ops import Network


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, config = checkpoint.config, ModelConfig.read(checkpoint, rank)
    biased = llama.biased_by(stated)
    layers = []
    for index, window in enumerate(windows_by_layer_type(stated)):
        layer = llama.layer(config, index, window, biased)
        if not stated.no_rope_layers[index]:  # despite its name, 1 marks a layer that rotates
            layer = replace(layer, attention=replace(layer.attention, rotary=None))
        layers.append(layer)
    return llama.Decoder(config, layers)
