"""Gemma 3: Gemma 2 with a norm on each query and key, and rotary embeddings by kind of layer."""

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import gemma2
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.config import ModelConfig
from torchberry.engine.network.ops import Network


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, layers = checkpoint.config, []
    configs = {
        kind: ModelConfig.read(checkpoint, rank, activation=stated.hidden_activation, kind=kind)
        for kind in set(stated.layer_types)
    }
    for index, kind in enumerate(stated.layer_types):
        config, prefix = configs[kind], f"model.layers.{index}.self_attn"
        norms = tuple(gemma2.norm(config, f"{prefix}.{of}_norm", config.head_dim) for of in "qk")
        layers.append(gemma2.layer(stated, config, index, head_norms=norms))
    return gemma2.network(stated, config, layers)
