"""Picks a step's tokens where its logits are. Only ids, and what was asked for, come back."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchberry.api.events import Token
from torchberry.engine.devices.transfers import Download, upload
from torchberry.engine.runners.interface import MAX_SEQUENCES
from torchberry.engine.sampling import device_ops
from torchberry.engine.sampling.device_ops import Rows
from torchberry.engine.sampling.host import Outcome, SampleRequest, nothing_allowed
from torchberry.engine.sampling.host_ops import likeliest, not_finite
from torchberry.engine.sampling.report import MIN_LOGPROB
from torchberry.engine.text.tokenizer import Tokenizer


class DeviceSamples:
    """Making one queues the device's work. It may change the logits."""

    @torch.inference_mode()
    def __init__(
        self, logits: torch.Tensor, draws: dict[int, list[SampleRequest]], vocabulary: int
    ) -> None:
        """`draws` are by row. Other rows are passed over."""
        whole = [row for row, own in draws.items() if not own or own[0].controls.logits]
        self._whole = {row: place for place, row in enumerate(whole)}
        tensors = {"rows": Rows(whole, logits).take(logits)} if whole else {}
        self._download = Download(tensors, logits.device)

        # A prompt's row has a draw for each choice. Slabs bound the memory that they take.
        rows = [row for row, own in draws.items() for _ in own]
        flat = [draw for own in draws.values() for draw in own]
        self._slabs = []
        for start in range(0, len(flat), MAX_SEQUENCES):
            span = slice(start, start + MAX_SEQUENCES)
            scores = Rows(rows[span], logits).take(logits, copy=len(flat) > MAX_SEQUENCES)
            self._slabs.append(_Slab(scores, flat[span], vocabulary))
        counts = [len(own) for own in draws.values()]
        starts = itertools.accumulate(counts, initial=0)
        self._spans = {r: range(s, s + n) for r, s, n in zip(draws, starts, counts, strict=False)}

        self.picks: torch.Tensor | None = None
        """On the device: for each row that has draws, the id of its first."""
        if self._slabs:
            ids = self._slabs[0].ids
            if len(self._slabs) > 1:
                ids = torch.cat([slab.ids for slab in self._slabs])
            firsts = [own.start if (own := self._spans.get(r)) else 0 for r in range(len(logits))]
            self.picks = Rows(firsts, ids).take(ids)

    def wait(self) -> None:
        self._rows = self._download.wait().get("rows", np.empty(0))
        for slab in self._slabs:
            slab.wait()

    def outcome(self, row: int, tokenizer: Tokenizer) -> Outcome:
        span, logits = self._spans[row], None
        if row in self._whole:
            scores: NDArray[np.float32] = self._rows[self._whole[row]]
            if not span:
                return scores
            likeliest(scores)  # which refuses NaN, so that none is reported as a score
            logits = scores.astype("<f4").tobytes()
        return [
            self._slabs[index // MAX_SEQUENCES].token(index % MAX_SEQUENCES, logits, tokenizer)
            for index in span
        ]


class _Slab:
    def __init__(self, logits: torch.Tensor, draws: list[SampleRequest], vocabulary: int) -> None:
        self._draws = draws
        results: dict[str, torch.Tensor] = {}
        reported = [row for row, draw in enumerate(draws) if draw.controls.logprobs]
        self._reported = {row: place for place, row in enumerate(reported)}
        if reported:
            rows = Rows(reported, logits)
            logprobs = rows.take(logits).log_softmax(1)
        self.ids = results["ids"] = self._pick(logits, vocabulary, results)
        if reported:
            results["logprobs"] = logprobs.gather(1, rows.take(self.ids)[:, None])[:, 0]
            if most := max(draws[row].controls.top_logprobs for row in reported):
                top = logprobs.topk(min(most, logits.shape[1]))
                results["top_logprobs"], results["top_ids"] = top
        self._download = Download(results, logits.device)

    def _pick(
        self, logits: torch.Tensor, vocabulary: int, results: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        draws, scores = self._draws, logits[:, :vocabulary]
        device_ops.edit(logits, draws)
        device_ops.ban_outside(scores, draws)
        results["best"], ids = scores.max(1)
        weighed = {
            row: draw
            for row, draw in enumerate(draws)
            if draw.forced is None and (draw.controls.sampled_logprobs or draw.controls.by_chance)
        }
        self._weighed = {row: place for place, row in enumerate(weighed)}
        if own := list(weighed.values()):
            rows = Rows(list(weighed), scores)
            weights = device_ops.weigh(rows.take(scores), rows.take(results["best"]), own)
            drawn = device_ops.race(weights, own).clamp_(max=vocabulary - 1)  # whatever NaN does
            if not all(chances := [draw.controls.by_chance for draw in own]):
                drawn = drawn.where(upload(np.array(chances), ids.device), rows.take(ids))
            rows.put(ids, drawn)
            if any(draw.controls.sampled_logprobs for draw in own):
                shares = weights.gather(1, drawn[:, None])[:, 0] / weights.sum(1)
                results["sampled_logprobs"] = shares.log()
        forced = {row: draw.forced for row, draw in enumerate(draws) if draw.forced is not None}
        if forced:
            Rows(list(forced), ids).put(ids, upload(np.array(list(forced.values())), ids.device))
        return ids

    def wait(self) -> None:
        arrays = self._download.wait()
        self._results: dict[str, Any] = {name: array.tolist() for name, array in arrays.items()}

    def token(self, row: int, logits: bytes | None, tokenizer: Tokenizer) -> Token:
        draw, results = self._draws[row], self._results
        id = results["ids"][row]
        if draw.forced is None:
            if not math.isfinite(best := results["best"][row]):
                raise nothing_allowed() if best < 0 else not_finite()
            if draw.controls.sampled_logprobs:
                return Token(id, b"", results["sampled_logprobs"][self._weighed[row]])
        if (place := self._reported.get(row)) is None:
            return Token(id, b"", None, None, logits)
        if math.isnan(logprob := results["logprobs"][place]):
            raise not_finite()
        alternatives = None
        if count := draw.controls.top_logprobs:
            top = zip(results["top_ids"][place], results["top_logprobs"][place], strict=True)
            alternatives = [
                Token(other, tokenizer.data(other), max(value, MIN_LOGPROB))
                for other, value in sorted(top, key=lambda pair: (-pair[1], pair[0]))[:count]
                if value > -math.inf
            ]
        return Token(id, b"", max(logprob, MIN_LOGPROB), alternatives, logits)
