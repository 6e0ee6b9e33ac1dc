"""Changes to a row of scores, as data, so that the host or a device can make them."""

import enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchberry.engine.sampling.probs import Scores

Ids = NDArray[np.int64]
MAX_SCORE = 1e38
"""The difference of two such scores still fits float32."""


class Stage(enum.IntEnum):
    """In the order they apply. Only FREQUENCY counts an id as often as it is named."""

    BIAS = enum.auto()
    SOURCE_PENALTY = enum.auto()
    PENALTY = enum.auto()
    PRESENCE = enum.auto()
    FREQUENCY = enum.auto()
    BAN = enum.auto()
    ONLY = enum.auto()


class Edit(NamedTuple):
    stage: Stage
    ids: Ids
    amount: float | Scores = 0.0
    """What is added to the scores; for a penalty, its factor."""


def edit(scores: Scores, edits: list[Edit]) -> None:
    for stage, ids, amount in edits:
        match stage:
            case Stage.BAN:
                scores[ids] = -np.inf
            case Stage.BIAS | Stage.PRESENCE:
                scores[ids] += amount
            case Stage.FREQUENCY:
                np.add.at(scores, ids, np.float32(amount))
            case Stage.SOURCE_PENALTY | Stage.PENALTY:
                old = scores[ids].astype(np.float64)
                new = np.where(old > 0, old / amount, old * amount)
                scores[ids] = np.minimum(np.maximum(new, -MAX_SCORE), MAX_SCORE)
            case Stage.ONLY:
                scores.fill(-np.inf)
                scores[ids] = 0
