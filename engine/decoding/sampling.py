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
    return np.random.Generator(np.random.Philox(key=seed, counter=position << 128))


def choose(scores: Scores, controls: Controls, seed: int, position: int) -> int:
    if controls.temperature == 0:
        return int(scores.argmax())
    return draw(weigh(scores, controls), randomness(seed, position))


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


def weigh(scores: Scores, controls: Controls) -> Scores:
    """Each token's probability as a share of the likeliest one's; 0 where a filter drops it."""
    with np.errstate(over="ignore"):
        weights: Scores = np.exp((scores - scores.max()) * np.float32(sharpness(controls)))
    if 0 < controls.top_k < len(scores):
        weights *= scores >= np.partition(scores, -controls.top_k)[-controls.top_k]
    if controls.top_p < 1:
        kept = _nucleus(scores, weights, controls.top_p)
        weights, unfiltered = np.zeros_like(weights), weights
        weights[kept] = unfiltered[kept]
    if controls.min_p > 0:
        weights *= weights >= controls.min_p
    return weights


def _nucleus(scores: Scores, weights: Scores, top_p: float) -> NDArray[np.intp]:
    """The shortest best-first run of ids whose mass reaches `top_p`."""
    total = float(weights.sum())
    # All tokens below this weight together cannot fill 1 - top_p, so only the rest need sorting.
    ids = np.flatnonzero(weights > (1 - top_p) * total / len(weights) / 2)
    mass = np.sort(weights[ids])[::-1].cumsum(dtype=np.float64)
    count = min(int(mass.searchsorted(top_p * total)) + 1, len(ids))
    candidates = scores[ids]
    last = np.partition(candidates, -count)[-count]
    return np.concatenate([ids[candidates > last], ids[candidates == last]])[:count]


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
