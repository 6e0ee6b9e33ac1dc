"""Reads a Llama-family checkpoint, one layer at a time, and checks it against its architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch
from safetensors import safe_open

from api.errors import ModelLoadError
from api.model_files import weight_files
from engine.runners.memory import count_parameters
from engine.runners.native.architecture import Architecture

M = TypeVar("M")
DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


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


class Checkpoint:
    def __init__(self, folder: Path, architecture: Architecture) -> None:
        self._shape = architecture
        self._files: dict[str, Path] = {}
        self.parameters = count_parameters(folder)
        kinds = set()
        for file in weight_files(folder):
            with safe_open(file, "pt") as tensors:
                for name in tensors.keys():  # noqa: SIM118
                    self._files[name] = file
                    tensor = tensors.get_slice(name)
                    if len(tensor.get_shape()) == 2:
                        kinds.add(tensor.get_dtype())
        if unknown := kinds - DTYPES.keys():
            raise ModelLoadError(f"its weights are stored as {min(unknown)}, not 16 or 32 bits")
        self.dtype = DTYPES[kinds.pop()] if len(kinds) == 1 else torch.float32

    def load(self, keep: Callable[[Linear, bool], M], device: torch.device) -> Weights[M]:
        """`keep(linear, gated)` turns each matrix into the runner's form as it is read."""
        shape = self._shape
        hidden, inner = shape.hidden, shape.intermediate
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim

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
                qkv=keep(
                    self._fused(attention, hidden, q_proj=queries, k_proj=keys, v_proj=keys), False
                ),
                out=keep(self._fused(attention, queries, o_proj=hidden), False),
                gate_up=keep(self._fused(mlp, hidden, gate_proj=inner, up_proj=inner), True),
                down=keep(self._fused(mlp, inner, down_proj=hidden), False),
            )

        embedding = table("model.embed_tokens")
        tied = shape.tied_embeddings and "lm_head.weight" not in self._files
        return Weights(
            embedding=embedding,
            layers=[layer(f"model.layers.{index}") for index in range(len(shape.windows))],
            final_norm=norm("model.norm"),
            lm_head=embedding if tied else table("lm_head"),
        )

    def _fused(self, block: str, inputs: int, **outputs: int) -> Linear:
        weights = [self._tensor(f"{block}.{n}.weight", size, inputs) for n, size in outputs.items()]
        biases = [
            self._tensor(f"{block}.{name}.bias", size)
            for name, size in outputs.items()
            if name in self._shape.biased
        ]
        return Linear(torch.cat(weights), torch.cat(biases) if biases else None)

    def _tensor(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self._files:
            raise ModelLoadError(f"its weights lack {name}")
        # Opened each time, so that the file's pages do not stay resident beside our copy.
        with safe_open(self._files[name], "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise ModelLoadError(f"{name} is {tuple(tensor.shape)}, but config.json says {shape}")
        return tensor
