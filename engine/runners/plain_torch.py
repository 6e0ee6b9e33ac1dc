"""The Llama forward pass in plain torch: the oracle of every kernel, and the path with none."""

import itertools
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from torchberry.engine.devices.transfers import upload
from torchberry.engine.network.weights import Linear, WeightLoader
from torchberry.engine.runners.interface import RunnerInfo
from torchberry.engine.runners.vectors import batch_embeddings, page_rows, replace_rows, slots_of
from torchberry.engine.scheduling.batch import PAGE_SIZE, Segment


class TorchRunner:
    def __init__(self, loader: WeightLoader, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.shape = shape = loader.shape
        self.rank = loader.rank
        self.dtype = dtype
        page = len(shape.windows) * 2 * PAGE_SIZE * shape.kv_heads * shape.head_dim
        self.info = RunnerInfo(
            description=f"torch forward pass on {device}",
            device=device,
            weight_bytes=loader.parameters * self.dtype.itemsize,
            page_bytes=page * self.dtype.itemsize,
            embedding_width=shape.hidden,
            logit_width=shape.vocabulary,
            runs_ahead=device.type != "cpu",
        )
        self.weights = loader.load(self._keep, device)
        self.frequencies = shape.frequencies.to(device)

    def explain(self, why: str) -> None:
        self.info = replace(self.info, description=self.info.description + why)

    def allocate(self, page_count: int) -> None:
        shape = self.shape
        self._cache = torch.empty(
            (len(shape.windows), 2, page_count * PAGE_SIZE, shape.kv_heads, shape.head_dim),
            dtype=self.dtype,
            device=self.device,
        )
        self.layer_caches = [(keys, values) for keys, values in self._cache]

    @torch.inference_mode()
    def copy_page(self, source: int, target: int) -> None:
        self._cache[:, :, page_rows(target)] = self._cache[:, :, page_rows(source)]

    @torch.inference_mode()
    def run(self, batch: list[Segment], picks: torch.Tensor | None = None) -> torch.Tensor:
        shape, weights, rank = self.shape, self.weights, self.rank
        positions = self._integers([place for segment in batch for place in segment.positions])
        angles = positions[:, None, None] * self.frequencies
        rotation = angles.cos() * shape.rotary_scale, angles.sin() * shape.rotary_scale
        lengths = [len(segment) for segment in batch]
        slots = [slots_of(segment, 0, segment.end, self.device) for segment in batch]
        new_slots = torch.cat([own[-length:] for own, length in zip(slots, lengths, strict=True)])

        residual = self._embed(batch, picks)
        rank.spread(residual)
        for layer, window, (keys, values) in zip(
            weights.layers, shape.windows, self.layer_caches, strict=True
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

        ends = zip(batch, itertools.accumulate(lengths), strict=True)
        wanted = self._integers([end - 1 for s, end in ends if s.wants_logits and rank.leads])
        return linear(weights.lm_head, self._rms_norm(residual[wanted], weights.final_norm))

    def _embed(self, batch: list[Segment], picks: torch.Tensor | None) -> torch.Tensor:
        if not self.rank.leads:
            return torch.empty((sum(map(len, batch)), self.shape.hidden), device=self.device)
        tokens = self._integers([token for segment in batch for token in segment.tokens])
        if picks is not None:
            tokens = tokens.where(tokens >= 0, picks[(~tokens).clamp(min=0)])
        residual = self.weights.embedding.weight[tokens].float()
        replace_rows(residual, batch_embeddings(batch))
        return residual

    def _rms_norm(self, x: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        if weight is None:
            return x
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.shape.norm_epsilon) * weight

    def _integers(self, values: list[int]) -> torch.Tensor:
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
