"""The layers of a BERT or its kin, over texts that lie end to end, in the CPU kernel or torch."""

import ctypes
import itertools
from array import array
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchberry.engine.kernel import binding
from torchberry.engine.kernel.binding import CEncoder, CEncoderLayer, CLayerNorm, WeightFormat
from torchberry.engine.kernel.packing import in_panels, pack

FAMILIES = ("bert", "camembert", "electra", "mpnet", "roberta", "xlm-roberta")


@dataclass(frozen=True)
class Layer:
    qkv: tuple[nn.Linear, ...]
    out: nn.Linear
    attention_norm: nn.LayerNorm
    up: nn.Linear
    down: nn.Linear
    output_norm: nn.LayerNorm


@dataclass(frozen=True)
class Stack:
    layers: list[Layer]
    heads: int
    distance_biases: Tensor | None
    """Of attention's scores, as [head, key's index less query's]. The middle is distance 0."""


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


class KernelLayers:
    """Unless `exact`, its weights are rounded to bfloat16, whose products are twice as fast."""

    def __init__(self, stack: Stack, workspace: binding.Workspace, exact: bool) -> None:
        self._workspace, self._exact = workspace, exact
        self._kept: list[Tensor] = []
        layers = (CEncoderLayer * len(stack.layers))(*map(self._layer, stack.layers))
        width = stack.layers[0].out.out_features
        self._struct = CEncoder(layers, None, len(layers), width, stack.heads)
        if (biases := stack.distance_biases) is not None:
            self._struct.distance_biases = self._address(biases)
            self._struct.reach = biases.shape[1] // 2

    def __call__(self, x: Tensor, lengths: list[int]) -> Tensor:
        x, starts = x.contiguous(), array("i", itertools.accumulate(lengths, initial=0))
        addresses = x.data_ptr(), starts.buffer_info()[0]
        self._workspace.encode(ctypes.byref(self._struct), *addresses, len(lengths))
        return x

    def _layer(self, layer: Layer) -> CEncoderLayer:
        matrices = self._matrix(*layer.qkv), *map(self._matrix, (layer.out, layer.up, layer.down))
        norms = (
            CLayerNorm(self._address(each.weight), self._address(each.bias), each.eps)
            for each in (layer.attention_norm, layer.output_norm)
        )
        return CEncoderLayer(*matrices, *norms)

    def _matrix(self, *parts: nn.Linear) -> binding.CMatrix:
        weight = torch.cat([part.weight for part in parts])
        if self._exact:
            matrix = pack(self._workspace, weight, WeightFormat.FLOAT32)
        else:
            matrix = pack(self._workspace, weight.bfloat16(), WeightFormat.CODED_BFLOAT16)
        matrix.bias = self._address(in_panels(torch.cat([part.bias for part in parts]), False))
        return matrix

    def _address(self, tensor: Tensor) -> int:
        self._kept.append(tensor.detach().clone())
        return self._kept[-1].data_ptr()
