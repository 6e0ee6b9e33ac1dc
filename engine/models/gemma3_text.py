"""Gemma 3: Gemma 2 with a norm on each query and key, and rotary embeddings by kind of layer."""

from torchberry.engine.devices.rank import Rank
from torchberry.engine.models import gemma2
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.ops import Network


def build(checkpoint: Checkpoint, rank: Rank) -> Network:
    stated, layers = checkpoint.config, []
    configs = {kind: gemma2.read_config(checkpoint, rank, kind) for kind in stated.layer_types}
    for index, kind in enumerate(stated.layer_types):
        config, scale = configs[kind], stated.query_pre_attn_scalar**-0.5
        norms = config.head_norms(*(f"model.layers.{index}.self_attn.{of}_norm" for of in "qk"))
        layers.append(gemma2.layer(stated, config, index, scale=scale, head_norms=norms))
    return gemma2.decoder(stated, config, layers)
