"""Reads a Llama-family checkpoint, one layer at a time, and checks it against its architecture."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import torch

from torchberry.engine.devices.rank import ALONE, Rank
from torchberry.engine.network.checkpoint import Checkpoint, report_progress
from torchberry.engine.network.config import ModelConfig

M = TypeVar("M")


@dataclass
class Linear:
    weight: torch.Tensor
    """[outputs, inputs]"""
    bias: torch.Tensor | None = None


@dataclass
class Layer(Generic[M]):
    attention_norm: torch.Tensor
    mlp_norm: torch.Tensor
    query_norm: torch.Tensor | None
    key_norm: torch.Tensor | None
    qkv: M
    out: M
    gate_up: M
    down: M


@dataclass
class Weights(Generic[M]):
    """Norms are float32; matrices are in whatever form their runner keeps."""

    embedding: M
    layers: list[Layer[M]]
    final_norm: torch.Tensor
    lm_head: M


@dataclass(frozen=True)
class _Axis:
    """A matrix's side that is split among ranks."""

    size: int
    own: slice

    @classmethod
    def of(cls, count: int, own: range, width: int = 1) -> "_Axis":
        return cls(count * width, slice(own.start * width, own.stop * width))


def _layer_parameters(shape: ModelConfig) -> int:
    heads = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    return len(shape.windows) * shape.hidden * (heads + 3 * shape.intermediate)


class WeightLoader:
    def __init__(
        self, checkpoint: Checkpoint, architecture: ModelConfig, rank: Rank = ALONE
    ) -> None:
        self.rank = rank
        self._checkpoint = checkpoint
        self._shape = architecture
        self._heads, self._kv_heads = rank.heads(architecture.heads, architecture.kv_heads)
        self._inner = rank.part(architecture.intermediate)
        self.shape = replace(
            architecture,
            heads=len(self._heads),
            kv_heads=len(self._kv_heads),
            intermediate=len(self._inner),
        )
        """Of the part that this rank loads."""
        self.dtype = checkpoint.dtype
        others = _layer_parameters(architecture) - _layer_parameters(self.shape)
        self.parameters = checkpoint.parameters - others
        self._unread = set(checkpoint.tensors)

    def load(self, keep: Callable[[Linear, bool], M], device: torch.device) -> Weights[M]:
        """`keep(linear, gated)` turns each matrix into the runner's form as it is read."""
        shape = self._shape
        hidden, inner = shape.hidden, _Axis.of(shape.intermediate, self._inner)
        queries = _Axis.of(shape.heads, self._heads, shape.head_dim)
        keys = _Axis.of(shape.kv_heads, self._kv_heads, shape.head_dim)

        def norm(name: str, size: int = hidden) -> torch.Tensor:
            return self._tensor(f"{name}.weight", size).to(device, torch.float32, copy=True)

        def table(name: str) -> M:
            return keep(Linear(self._tensor(f"{name}.weight", shape.vocabulary, hidden)), False)

        def layer(name: str) -> Layer[M]:
            attention, mlp = f"{name}.self_attn", f"{name}.mlp"
            query_norm, key_norm = (
                norm(f"{attention}.{part}_norm", shape.head_dim) if shape.head_norms else None
                for part in "qk"
            )
            return Layer(
                attention_norm=norm(f"{name}.input_layernorm"),
                mlp_norm=norm(f"{name}.post_attention_layernorm"),
                query_norm=query_norm,
                key_norm=key_norm,
                qkv=keep(self._fused(attention, q_proj=queries, k_proj=keys, v_proj=keys), False),
                out=keep(self._summed(attention, "o_proj", queries), False),
                gate_up=keep(self._fused(mlp, gate_proj=inner, up_proj=inner), True),
                down=keep(self._summed(mlp, "down_proj", inner), False),
            )

        embedding = table("model.embed_tokens")
        tied = shape.tied_embeddings and "lm_head.weight" not in self._checkpoint.tensors
        weights = Weights(
            embedding=embedding,
            layers=[layer(f"model.layers.{index}") for index in range(len(shape.windows))],
            final_norm=norm("model.norm"),
            lm_head=embedding if tied else table("lm_head"),
        )
        if self.rank.leads:  # the others leave out some biases
            self._checkpoint.refuse_unused(self._unread)
        return weights

    def _fused(self, block: str, **outputs: _Axis) -> Linear:
        weights = [
            self._tensor(f"{block}.{name}.weight", axis.size, self._shape.hidden)[axis.own]
            for name, axis in outputs.items()
        ]
        biases = [
            self._tensor(f"{block}.{name}.bias", axis.size)[axis.own]
            for name, axis in outputs.items()
            if name in self._shape.biased
        ]
        return Linear(torch.cat(weights), torch.cat(biases) if biases else None)

    def _summed(self, block: str, name: str, inputs: _Axis) -> Linear:
        """The ranks add up their products, so only one of them has the bias."""
        hidden = self._shape.hidden
        weight = self._tensor(f"{block}.{name}.weight", hidden, inputs.size)[:, inputs.own]
        biased = name in self._shape.biased and self.rank.leads
        bias = self._tensor(f"{block}.{name}.bias", hidden).clone() if biased else None
        return Linear(weight.clone(memory_format=torch.contiguous_format), bias)

    def _tensor(self, name: str, *shape: int) -> torch.Tensor:
        tensor, total = self._checkpoint.read(name, *shape), len(self._checkpoint.tensors)
        self._unread.discard(name)
        report_progress(total - len(self._unread), total)
        return tensor
