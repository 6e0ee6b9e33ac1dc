"""Ministral: Mistral with windows by layer."""

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import llama
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig, windows_by_layer_type
from torchberry.engine.network.ops import Network


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    config, windows = ModelConfig.read(checkpoint, rank), windows_by_layer_type(checkpoint.config)
    return llama.Decoder(config, [llama.layer(config, *each) for each in enumerate(windows)])
