"""The Llama forward pass in plain torch: the oracle of every kernel, and the path with none."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn import functional

from torchberry.engine.cache.spec import CacheSpec, KvFormat, PagedLayerSpec
from torchberry.engine.devices.transfers import replace_rows, upload
from torchberry.engine.network.weights import Linear, WeightLoader
from torchberry.engine.runners.interface import RunnerInfo
from torchberry.engine.runners.kv_tensors import KvTensors
from torchberry.engine.runners.step import StepInput, StepOutput


class TorchRunner:
    def __init__(self, loader: WeightLoader, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.shape = shape = loader.shape
        self.rank = loader.rank
        self.dtype = dtype
        layer = PagedLayerSpec(shape.kv_heads, shape.head_dim, shape.head_dim)
        self.info = RunnerInfo(
            description=f"torch forward pass on {device}",
            device=device,
            weight_bytes=loader.parameters * self.dtype.itemsize,
            cache=CacheSpec((layer,) * len(shape.windows), KvFormat(dtype.itemsize)),
            embedding_width=shape.hidden,
            logit_width=shape.vocabulary,
            runs_ahead=device.type != "cpu",
        )
        self.weights = loader.load(self._keep, device)
        self.frequencies = shape.frequencies.to(device)

    def explain(self, why: str) -> None:
        self.info = replace(self.info, description=self.info.description + why)

    def allocate(self, page_count: int) -> None:
        self.kv = KvTensors(self.info.cache, page_count, self.dtype, self.device)

    @torch.inference_mode()
    def run(self, step: StepInput) -> StepOutput:
        self.kv.copy_pages(step.copies)
        shape, weights, rank = self.shape, self.weights, self.rank
        angles = self._integers(step.positions)[:, None, None] * self.frequencies
        rotation = angles.cos() * shape.rotary_scale, angles.sin() * shape.rotary_scale
        lengths = [span.rows for span in step.each_span()]
        slots = [self._integers(step.context_slots(span)) for span in step.each_span()]
        new_slots = self._integers(step.slots())

        residual = self._embed(step)
        rank.spread(residual)
        for layer, window, (keys, values) in zip(
            weights.layers, shape.windows, self.kv.layers, strict=True
        ):
            qkv = linear(layer.qkv, self._rms_norm(residual, layer.attention_norm))
            query, key, value = qkv.unflatten(1, (-1, shape.head_dim)).split(
                [shape.heads, shape.kv_heads, shape.kv_heads], dim=1
            )
            query = rotate(self._rms_norm(query, layer.query_norm), *rotation)
            key = rotate(self._rms_norm(key, layer.key_norm), *rotation)
            keys[new_slots], values[new_slots] = key.to(keys.dtype), value.to(keys.dtype)
            attended = [
                attend(queries.to(keys.dtype), keys[own], values[own], window)
                for queries, own in zip(query.split(lengths), slots, strict=True)
            ]
            residual += rank.sum(linear(layer.out, torch.cat(attended)))
            gate, up = linear(layer.gate_up, self._rms_norm(residual, layer.mlp_norm)).chunk(2, 1)
            residual += rank.sum(linear(layer.down, functional.silu(gate) * up))

        last = residual[self._integers(step.wanted if rank.leads else [])]
        return StepOutput(linear(weights.lm_head, self._rms_norm(last, weights.final_norm)))

    def _embed(self, step: StepInput) -> torch.Tensor:
        tokens = self._integers(step.tokens)
        if step.carried:
            token_ids, sources = step.carried
            tokens[self._integers([*sources])] = token_ids[self._integers([*sources.values()])]
        residual = self.weights.embedding.weight[tokens].float()
        replace_rows(residual, step.embeddings)
        return residual

    def _rms_norm(self, x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        if weight is None:
            return x
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.shape.norm_epsilon) * weight

    def _integers(self, values: ArrayLike) -> torch.Tensor:
        return upload(np.array(values, np.int64), self.device)

    def _keep(self, matrix: Linear, _gated: bool) -> Linear:
        bias = None if matrix.bias is None else matrix.bias.to(self.device, self.dtype)
        return Linear(matrix.weight.to(self.device, self.dtype), bias)


def linear(matrix: Linear, x: torch.Tensor) -> torch.Tensor:
    return functional.linear(x.to(matrix.weight.dtype), matrix.weight, matrix.bias).float()


def rotate(heads: torch.Tensor, cosine: torch.Tensor, sine: torch.Tensor) -> torch.Tensor:
    a, b = heads.chunk(2, -1)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine], -1)


def attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int
) -> torch.Tensor:
    """Each is [tokens, heads, head_dim]; the queries belong to the last of the keys' tokens."""
    index = torch.arange(len(keys), device=keys.device)
    distance = index[-len(queries) :, None] - index
    visible = (distance >= 0) & (distance < (window or len(keys)))
    query, key, value = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    mixed = functional.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
    return mixed[0].transpose(0, 1).flatten(1)
