"""Temperature, top-k, top-p and min-p, and the draw itself."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from api.controls import Controls

Scores = NDArray[np.float32]
Real = TypeVar("Real", np.float32, np.float64)
BLOCK = 256


def randomness(seed: int, position: int) -> np.random.Generator:
    """It depends on nothing else, so a resumed or preempted choice draws what it would have."""
    return np.random.default_rng(position << 64 | seed)


def choose(scores: Scores, controls: Controls, seed: int, position: int) -> int:
    """Top-p with no sort: draw, and if the token is outside, draw again among those ahead."""
    if controls.temperature == 0:
        return int(scores.argmax())
    weights, random = _top_k_weights(scores, controls), randomness(seed, position)
    candidates = weights * (weights >= controls.min_p) if controls.min_p else weights
    if controls.top_p == 1:
        return draw(candidates, random)
    nucleus = controls.top_p * weights.sum()
    while True:
        id = draw(candidates, random)
        ahead = scores > scores[id]
        ahead[:id] |= scores[:id] == scores[id]
        weights_ahead = weights * ahead
        if (mass := weights_ahead.sum()) < nucleus or mass == 0:
            return id
        candidates = weights_ahead  # likelier than a candidate, so they pass min-p too


def sharpness(controls: Controls) -> float:
    # Beyond these bounds the result is the same, and float32 would make it NaN.
    return 1 / min(max(controls.temperature, 1e-30), 1e30)


def log_softmax(scores: NDArray[Real]) -> NDArray[Real]:
    with np.errstate(over="ignore"):
        shifted = scores - scores.max()
    logprobs: NDArray[Real] = shifted - np.log(np.exp(shifted).sum())
    return logprobs


def best_first(scores: NDArray[Real], count: int) -> NDArray[np.intp]:
    """The ids of the `count` best scores, the lower id first on a tie. Banned ids are left out."""
    rank = -min(count, len(scores))
    floor = max(np.partition(scores, rank)[rank], np.finfo(scores.dtype).min)
    ids = np.flatnonzero(scores >= floor)
    return ids[np.argsort(-scores[ids], kind="stable")[:count]]


def allowed(scores: Scores, controls: Controls) -> NDArray[np.bool_]:
    """Which tokens the filters leave, for a search that needs all of them."""
    weights = _top_k_weights(scores, controls)
    ids = np.flatnonzero((weights > 0) & (weights >= controls.min_p))
    if controls.top_p < 1:
        mass = np.sort(weights[ids])[::-1].cumsum(dtype=np.float64)
        count = min(int(mass.searchsorted(controls.top_p * weights.sum())) + 1, len(ids))
        last = np.partition(scores, -count)[-count]
        ids = np.concatenate([np.flatnonzero(scores > last), np.flatnonzero(scores == last)])[
            :count
        ]
    kept = np.zeros(len(scores), np.bool_)
    kept[ids] = True
    return kept


def _top_k_weights(scores: Scores, controls: Controls) -> Scores:
    """Each token's probability as a share of the likeliest one's; 0 where top-k drops it."""
    with np.errstate(over="ignore"):
        weights: Scores = scores - scores.max()
        if controls.temperature != 1:
            weights *= np.float32(sharpness(controls))
    np.exp(weights, out=weights)
    if 0 < controls.top_k < len(scores):
        weights *= scores >= np.partition(scores, -controls.top_k)[-controls.top_k]
    return weights


def draw(weights: Scores, random: np.random.Generator) -> int:
    """A race of exponential clocks among blocks of ids, then inside the winning block.

    Walking the cumulative sum would be as exact, but rounding in any earlier token would move the
    result. A race changes only at a near tie, and two rounds need few random numbers.
    """
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))
    clocks = -np.log(random.random(BLOCK + len(blocks)))
    first = int((blocks / clocks[BLOCK:]).argmax()) * BLOCK
    block = weights[first : first + BLOCK]
    return first + int((block / clocks[: len(block)]).argmax())
