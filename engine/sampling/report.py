"""What a request asks to be told about each token, read from the logits before any control."""

import numpy as np

from torchberry.api.controls import Controls
from torchberry.api.events import Token
from torchberry.engine.sampling.host_ops import best_first, likeliest, log_softmax
from torchberry.engine.sampling.probs import Scores
from torchberry.engine.text.tokenizer import Tokenizer

MIN_LOGPROB = -9999.0


class Report:
    def __init__(self, logits: Scores, controls: Controls, tokenizer: Tokenizer) -> None:
        if controls.logits or controls.logprobs:
            likeliest(logits)  # which refuses NaN, so that none is reported as a score
        self._logits = logits.astype("<f4").tobytes() if controls.logits else None
        self._logprobs = log_softmax(logits) if controls.logprobs else None
        self._alternatives = None
        if self._logprobs is not None and controls.top_logprobs:
            best = best_first(self._logprobs, controls.top_logprobs).tolist()
            self._alternatives = [Token(id, tokenizer.data(id), self._logprob(id)) for id in best]

    def token(self, id: int) -> Token:
        """Its bytes are left for whoever writes it."""
        return Token(id, b"", self._logprob(id), self._alternatives, self._logits)

    def _logprob(self, id: int) -> float | None:
        if self._logprobs is None:
            return None
        return float(np.fmax(self._logprobs[id], MIN_LOGPROB))
