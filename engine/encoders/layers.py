"""The layers of a BERT or its kin: found in transformers' model, and run in torch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchberry.engine.encoders.stack import Layer, Stack

FAMILIES = ("bert", "camembert", "electra", "mpnet", "roberta", "xlm-roberta")


def has_stack(config: Any) -> bool:
    is_usual = getattr(config, "hidden_act", None) == "gelu" and not vars(config).get("is_decoder")
    is_projected = getattr(config, "embedding_size", None) not in (None, config.hidden_size)
    return config.model_type in FAMILIES and is_usual and not is_projected


def stack_of(base: Any, longest: int) -> Stack:
    """Of one of transformers' models."""
    encoder, biases = base.encoder, None
    if base.config.model_type == "mpnet":
        buckets = encoder.relative_position_bucket(torch.arange(1 - longest, longest))
        table = encoder.relative_attention_bias.weight
        biases = table[buckets.to(table.device)].T.contiguous()
    return Stack([*map(_layer, encoder.layer)], base.config.num_attention_heads, biases)


def _layer(layer: Any) -> Layer:
    attention, rest = layer.attention, (layer.intermediate.dense, layer.output.dense)
    if own := getattr(attention, "attn", None):  # as MPNet names them
        first = (own.q, own.k, own.v), own.o, attention.LayerNorm
    else:
        own, output = attention.self, attention.output
        first = (own.query, own.key, own.value), output.dense, output.LayerNorm
    return Layer(*first, *rest, layer.output.LayerNorm)


class TorchLayers:
    """Only attention is padded, so that a GPU does it in one call."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack

    def __call__(self, x: Tensor, lengths: list[int]) -> Tensor:
        places = torch.arange(max(lengths), device=x.device)
        is_token = places < torch.tensor(lengths, device=x.device)[:, None]
        own_rows = is_token.flatten().nonzero().flatten()
        rows = (is_token.flatten().cumsum(0) - 1).view_as(is_token)
        mask = torch.where(is_token, 0, -torch.inf)[:, None, None].to(x.dtype)
        if (biases := self._stack.distance_biases) is not None:
            mask = mask + biases[:, places - places[:, None] + biases.shape[1] // 2]
        for layer in self._stack.layers:
            heads = (part(x)[rows].unflatten(2, (self._stack.heads, -1)) for part in layer.qkv)
            query, key, value = (each.transpose(1, 2) for each in heads)
            mixed = functional.scaled_dot_product_attention(query, key, value, mask)
            x = layer.attention_norm(
                x + layer.out(mixed.transpose(1, 2).flatten(2).flatten(0, 1)[own_rows])
            )
            x = layer.output_norm(x + layer.down(functional.gelu(layer.up(x))))
        return x
