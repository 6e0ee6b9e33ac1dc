"""What `host_ops.py` and the edits do, for many rows at once, in torch, on any device.

No shape or branch here depends on a tensor's values, so nothing waits for the device.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from torchberry.engine.devices.transfers import upload
from torchberry.engine.sampling.host_ops import inverse_temperature
from torchberry.engine.sampling.interface import SampleRequest
from torchberry.engine.sampling.logits_processors import MAX_SCORE, Edit, Stage
from torchberry.engine.sampling.probs import BLOCK

SORTED_ROWS = 128
"""At once. A sort takes some ten times the memory of its scores."""
# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed integers.
STRIDE = 0x9E3779B97F4A7C15 - 2**64
MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


class RowSelection:
    """Some rows of a tensor, in order. When they are all of them, nothing is copied."""

    def __init__(self, chosen: list[int], of: torch.Tensor) -> None:
        everyone = chosen == list(range(len(of)))
        self._index = None if everyone else upload(np.array(chosen, np.int64), of.device)

    def take(self, tensor: torch.Tensor, copy: bool = False) -> torch.Tensor:
        if self._index is None:
            return tensor.clone() if copy else tensor
        return tensor.index_select(0, self._index)

    def put(self, tensor: torch.Tensor, rows: torch.Tensor) -> None:
        if self._index is not None:
            tensor.index_copy_(0, self._index, rows)
        elif rows is not tensor:
            tensor.copy_(rows)


def column(values: Sequence[float], dtype: Any, beside: torch.Tensor) -> torch.Tensor:
    return upload(np.array(values, dtype)[:, None], beside.device)


def edit(scores: torch.Tensor, requests: list[SampleRequest]) -> None:
    """In place. Each stage is a few calls, however many rows have it."""
    stages: dict[Stage, list[tuple[int, Edit]]] = defaultdict(list)
    for row, request in enumerate(requests):
        for each in request.edits:
            stages[each.stage].append((row, each))
    flat, device = scores.view(-1), scores.device
    for stage, edits in sorted(stages.items()):
        rows, counts = np.array([row for row, _ in edits]), [len(each.ids) for _, each in edits]
        ids = np.concatenate([each.ids for _, each in edits])
        index = upload(ids + rows.repeat(counts) * scores.shape[1], device)
        if stage is Stage.BAN:
            flat.index_fill_(0, index, -math.inf)
            continue
        if stage is Stage.ONLY:
            scores.index_fill_(0, upload(rows, device), -math.inf)
            flat.index_fill_(0, index, 0)
            continue
        each_amount = [np.full(len(each.ids), each.amount, np.float64) for _, each in edits]
        amounts = upload(np.concatenate(each_amount), device)
        if stage is Stage.FREQUENCY:
            flat.index_add_(0, index, amounts.float())
        elif stage in (Stage.BIAS, Stage.PRESENCE):
            flat.index_copy_(0, index, flat[index] + amounts.float())
        else:
            old = flat[index].double()
            new = torch.where(old > 0, old / amounts, old * amounts)
            flat.index_copy_(0, index, new.clamp(-MAX_SCORE, MAX_SCORE).float())


def ban_outside(scores: torch.Tensor, requests: list[SampleRequest]) -> None:
    """The masks travel packed."""
    width = scores.shape[1]
    masks = {row: d.mask[: -(-width // 8)] for row, d in enumerate(requests) if d.mask is not None}
    if masks:
        rows, device = RowSelection(list(masks), scores), scores.device
        bits = upload((1 << np.arange(8)).astype(np.uint8), device)
        banned = upload(np.stack(list(masks.values())), device)[:, :, None] & bits == 0
        rows.put(scores, rows.take(scores).masked_fill_(banned.flatten(1)[:, :width], -math.inf))


def weigh(scores: torch.Tensor, best: torch.Tensor, requests: list[SampleRequest]) -> torch.Tensor:
    """Each token's probability as a share of the likeliest one's; 0 if a filter drops it."""
    controls, width = [request.controls for request in requests], scores.shape[1]
    weights = scores - best[:, None]
    if any(each.temperature != 1 for each in controls):
        weights *= column([inverse_temperature(each) for each in controls], np.float32, scores)
    weights.exp_()
    ranked = [row for row, c in enumerate(controls) if 0 < c.top_k < width or c.top_p < 1]
    for start in range(0, len(ranked), SORTED_ROWS):
        some = ranked[start : start + SORTED_ROWS]
        rows, own = RowSelection(some, scores), [controls[row] for row in some]
        top_k = [each.top_k if 0 < each.top_k < width else width for each in own]
        top_p = [each.top_p if each.top_p < 1 else math.inf for each in own]
        rows.put(weights, _keep_top(rows.take(scores), rows.take(weights), top_k, top_p))
    if any(each.min_p for each in controls):
        weights *= weights >= column([each.min_p for each in controls], np.float32, scores)
    return weights


def _keep_top(
    scores: torch.Tensor, weights: torch.Tensor, top_k: list[int], top_p: list[float]
) -> torch.Tensor:
    """Top-k keeps all of a tie, and top-p its lowest ids."""
    ordered, order = scores.sort(dim=1, descending=True, stable=True)
    kept = weights.gather(1, order)
    kept *= ordered >= ordered.gather(1, column(top_k, np.int64, scores) - 1)
    mass = kept.cumsum(1)
    kept[:, 1:] *= mass[:, :-1] < mass[:, -1:] * column(top_p, np.float32, scores)
    return weights.scatter_(1, order, kept)


def race(weights: torch.Tensor, requests: list[SampleRequest]) -> torch.Tensor:
    """An id for each row: a race of exponential clocks among blocks of ids, then inside one."""
    if padding := -weights.shape[1] % BLOCK:
        weights = functional.pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, BLOCK))
    clocks = _clocks(requests, BLOCK + blocks.shape[1], weights.device)
    block = (blocks.sum(2) / clocks[:, BLOCK:]).argmax(1)
    inside = blocks.gather(1, block[:, None, None].expand(-1, 1, BLOCK))[:, 0]
    return torch.add((inside / clocks[:, :BLOCK]).argmax(1), block, alpha=BLOCK)


def _clocks(requests: list[SampleRequest], count: int, device: torch.device) -> torch.Tensor:
    """They depend on seed and position alone, so a resumed choice draws what it would have."""
    seeds = np.array([request.seed for request in requests], np.uint64).view(np.int64)
    positions = np.array([request.position for request in requests], np.int64)
    keys = _mix(_mix(torch.from_numpy(seeds)) + torch.from_numpy(positions * STRIDE))
    counters = upload(np.arange(1, count + 1) * STRIDE, device)
    bits = _mix(upload(keys.numpy(), device)[:, None] + counters)
    return torch.log((_shift(bits, 12).double() + 0.5) / 2**52).neg_()


def _mix(bits: torch.Tensor) -> torch.Tensor:
    for shift, factor in MIXERS:
        bits = (bits ^ _shift(bits, shift)) * factor
    return bits ^ _shift(bits, 31)


def _shift(bits: torch.Tensor, by: int) -> torch.Tensor:
    """To the right, as if they had no sign."""
    return (bits >> by) & ((1 << (64 - by)) - 1)
