"""The torch back end: the oracle of every kernel, and the path with none."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from torchberry.engine.cache.spec import KvFormat
from torchberry.engine.devices.rank import ALONE, Rank
from torchberry.engine.devices.transfers import replace_rows, upload
from torchberry.engine.network.checkpoint import Checkpoint
from torchberry.engine.network.ops import Attention, Experts
from torchberry.engine.network.program import Program
from torchberry.engine.network.weights import Linear, Matrix, Norm
from torchberry.engine.runners.interface import RunnerInfo
from torchberry.engine.runners.kv_tensors import KvTensors
from torchberry.engine.runners.step import StepInput, StepOutput

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}


def lacks(program: Program) -> str | None:
    return program.activation_outside(ACTIVATIONS)


class TorchRunner:
    def __init__(
        self,
        program: Program,
        checkpoint: Checkpoint,
        device: torch.device,
        dtype: torch.dtype,
        rank: Rank = ALONE,
    ) -> None:
        self.program, self.device, self.dtype, self.rank = program, device, dtype, rank
        self.info = RunnerInfo(
            description=f"torch forward pass on {device}",
            device=device,
            weight_bytes=program.parameters * dtype.itemsize,
            cache=program.cache_spec(KvFormat(dtype.itemsize)),
            embedding_width=program.embedding_width,
            logit_width=program.logit_width,
            runs_ahead=device.type != "cpu",
        )
        self.weights = program.load(checkpoint, device, self._keep)
        rotaries = {each.rotary for each in program.attentions if each.rotary}
        self.frequencies = {rotary: rotary.frequencies.to(device) for rotary in rotaries}

    def explain(self, why: str) -> None:
        self.info = replace(self.info, description=self.info.description + why)

    def allocate(self, page_count: int) -> None:
        self.kv = KvTensors(self.info.cache, page_count, self.dtype, self.device)
        self.caches = dict(zip(self.program.attentions, self.kv.layers, strict=True))

    @torch.inference_mode()
    def run(self, step: StepInput) -> StepOutput:
        self.kv.copy_pages(step.copies)
        return StepOutput(self.program.network.forward(TorchOps(self, step)))

    def _keep(self, _linear: Linear, matrix: Matrix) -> Matrix:
        """Copies, so that no file stays mapped."""
        weight, bias = matrix
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        return Matrix(weight.to(self.device, self.dtype, copy=True).contiguous(), bias)


class TorchOps:
    """For one step. Rows are float32 between operations."""

    def __init__(self, runner: TorchRunner, step: StepInput) -> None:
        self._runner, self._step = runner, step
        self._lengths = [span.rows for span in step.each_span()]
        self._contexts = [self._integers(step.context_slots(span)) for span in step.each_span()]
        self._slots = self._integers(step.slots())
        positions, self._rotations = self._integers(step.positions), {}
        for rotary, frequencies in runner.frequencies.items():
            angles = positions[:, None, None] * frequencies
            self._rotations[rotary] = angles.cos() * rotary.scale, angles.sin() * rotary.scale

    def embed(self, table: Linear, scale: float = 1.0, replaced_scale: float = 1.0) -> Tensor:
        tokens = self._integers(self._step.tokens)
        if self._step.carried:
            token_ids, sources = self._step.carried
            tokens[self._integers([*sources])] = token_ids[self._integers([*sources.values()])]
        residual = self._runner.weights.matrices[table].weight[tokens].float() * scale
        if replaced := self._step.embeddings:
            replace_rows(residual, replaced)
            residual[self._integers([*replaced])] *= replaced_scale
        self._runner.rank.spread(residual)
        return residual

    def linear(
        self,
        weight: Linear,
        x: Tensor,
        *,
        norm: Norm | None = None,
        gated: str | None = None,
        add_to: Tensor | None = None,
    ) -> Tensor:
        product = self._product(weight, self._normed(x, norm) if norm else x)
        if weight.is_partial:
            self._runner.rank.sum(product)
        if gated:
            gate, up = product.chunk(2, 1)
            return ACTIVATIONS[gated](gate) * up
        return product if add_to is None else add_to.add_(product)

    def norm(self, norm: Norm, x: Tensor, *, add_to: Tensor) -> None:
        add_to += self._normed(x, norm)

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        counts = [attention.heads, attention.kv_heads, attention.kv_heads]
        query, key, value = qkv.unflatten(1, (-1, attention.head_dim)).split(counts, dim=1)
        if attention.head_norms:
            query, key = map(self._normed, (query, key), attention.head_norms)
        if attention.rotary:
            query, key = (rotate(x, *self._rotations[attention.rotary]) for x in (query, key))
        keys, values = self._runner.caches[attention]
        keys[self._slots], values[self._slots] = key.to(keys.dtype), value.to(keys.dtype)
        each = zip(query.to(keys.dtype).split(self._lengths), self._contexts, strict=True)
        how = attention.window, attention.scale, attention.softcap
        return torch.cat([attend(q, keys[own], values[own], *how) for q, own in each])

    def experts(
        self, experts: Experts, x: Tensor, *, norm: Norm, gated: str, add_to: Tensor
    ) -> None:
        x = self._normed(x, norm)
        weights, chosen = self.linear(experts.router, x).softmax(1).topk(experts.chosen)
        if experts.renormalizes:
            weights /= weights.sum(1, keepdim=True)
        mixture = torch.zeros_like(add_to)
        for index in chosen.unique().tolist():
            rows, choices = torch.where(chosen == index)
            gate_up, down = experts.mlps[index]
            inner = self.linear(gate_up, x[rows], gated=gated)
            mixture[rows] += self._product(down, inner) * weights[rows, choices, None]
        if experts.mlps[0].down.is_partial:
            self._runner.rank.sum(mixture)
        add_to += mixture

    def logits(
        self, weight: Linear, x: Tensor, *, norm: Norm, softcap: float | None = None
    ) -> Tensor:
        wanted = self._integers(self._step.wanted if self._runner.rank.leads else [])
        return capped(self.linear(weight, x[wanted], norm=norm), softcap)

    def _product(self, weight: Linear, x: Tensor) -> Tensor:
        product = functional.linear(
            x.to(self._runner.dtype), *self._runner.weights.matrices[weight]
        )
        return product.float() if weight.scale == 1 else product.float() * weight.scale

    def _normed(self, x: Tensor, norm: Norm) -> Tensor:
        parts, gain = x.reshape(-1, norm.size), self._runner.weights.norms[norm]
        scales = torch.rsqrt(parts.square().mean(-1, keepdim=True) + norm.epsilon)
        return (parts * scales * gain).view(x.shape)

    def _integers(self, values: ArrayLike) -> Tensor:
        return upload(np.array(values, np.int64), self._runner.device)


def rotate(heads: Tensor, cosine: Tensor, sine: Tensor) -> Tensor:
    half = cosine.shape[-1]
    a, b, rest = heads.split([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([a * cosine - b * sine, b * cosine + a * sine, rest], -1)


def capped(x: Tensor, softcap: float | None) -> Tensor:
    return (x / softcap).tanh() * softcap if softcap else x


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    window: int,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Each is [tokens, heads, head_dim]; the queries belong to the last of the keys' tokens."""
    index = torch.arange(len(keys), device=keys.device)
    distance = index[-len(queries) :, None] - index
    visible = (distance >= 0) & (distance < (window or len(keys)))
    query, key, value = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    if softcap:  # which torch's own attention lacks
        key, value = (x.repeat_interleave(len(query[0]) // len(x[0]), 1) for x in (key, value))
        scores = capped(query @ key.mT * (scale or query.shape[-1] ** -0.5), softcap)
        mixed = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value
    else:
        mixed = functional.scaled_dot_product_attention(
            query, key, value, visible, scale=scale, enable_gqa=True
        )
    return mixed[0].transpose(0, 1).flatten(1)
