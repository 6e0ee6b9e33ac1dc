"""Temperature, top-k, top-p and min-p, and the draw itself."""

import numpy as np
from numpy.typing import NDArray

from api.controls import Controls

Scores = NDArray[np.float32]
BLOCK = 256


def randomness(seed: int, position: int) -> np.random.Generator:
    """It depends on nothing else, so a resumed or preempted choice draws what it would have."""
    return np.random.Generator(np.random.Philox(key=seed, counter=position << 128))


def choose(scores: Scores, controls: Controls, seed: int, position: int) -> int:
    best = int(scores.argmax())
    if not np.isfinite(scores[best]):
        raise FloatingPointError("the model's logits are not finite")
    if controls.temperature == 0:
        return best
    return draw(weigh(scores, controls), randomness(seed, position))


def weigh(scores: Scores, controls: Controls) -> Scores:
    """Each token's probability as a share of the likeliest one's; 0 where a filter drops it."""
    # Beyond these bounds the result is the same, and float32 would make it NaN.
    sharpness = np.float32(1 / min(max(controls.temperature, 1e-30), 1e30))
    with np.errstate(over="ignore"):
        weights: Scores = np.exp((scores - scores.max()) * sharpness)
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
