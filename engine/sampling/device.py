"""The sampler for logits that are on a device. Only ids, and what was asked for, come back."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchberry.api.events import Token
from torchberry.engine.devices.transfers import Download, upload
from torchberry.engine.sampling import device_ops
from torchberry.engine.sampling.device_ops import RowSelection
from torchberry.engine.sampling.host_ops import likeliest, not_finite
from torchberry.engine.sampling.interface import (
    MIN_LOGPROB,
    RequestsByRow,
    SampleRequest,
    nothing_allowed,
)
from torchberry.engine.sampling.probs import Scores
from torchberry.engine.scheduling.budget import MAX_SEQUENCES
from torchberry.engine.text.tokenizer import Tokenizer


@dataclass
class DeviceSampler:
    vocabulary: int
    tokenizer: Tokenizer
    max_sequences: int = MAX_SEQUENCES

    def sample(self, logits: torch.Tensor, requests: RequestsByRow) -> "DeviceSamples":
        return DeviceSamples(self, logits, requests)


class DeviceSamples:
    """Making one queues the device's work, so every row's requests are made at once."""

    @torch.inference_mode()
    def __init__(self, sampler: DeviceSampler, logits: torch.Tensor, asking: RequestsByRow) -> None:
        self._tokenizer, vocabulary = sampler.tokenizer, sampler.vocabulary
        self._failures: dict[int, Exception] = {}
        requests: dict[int, list[SampleRequest]] = {}
        for row, ask in asking.items():
            try:
                requests[row] = ask()
            except Exception as problem:
                self._failures[row] = problem
        whole = [row for row, own in requests.items() if not own or own[0].controls.logits]
        self._whole = {row: place for place, row in enumerate(whole)}
        tensors = {"rows": RowSelection(whole, logits).take(logits)} if whole else {}
        self._download = Download(tensors, logits.device)

        # A prompt's row has a request for each choice. Slabs bound the memory that they take.
        rows = [row for row, own in requests.items() for _ in own]
        flat = [request for own in requests.values() for request in own]
        self._slabs = []
        for start in range(0, len(flat), MAX_SEQUENCES):
            span = slice(start, start + MAX_SEQUENCES)
            scores = RowSelection(rows[span], logits).take(logits, copy=len(flat) > MAX_SEQUENCES)
            self._slabs.append(_Slab(scores, flat[span], vocabulary))
        counts = [len(own) for own in requests.values()]
        starts = itertools.accumulate(counts, initial=0)
        self._spans = {
            r: range(s, s + n) for r, s, n in zip(requests, starts, counts, strict=False)
        }

        self.token_ids: torch.Tensor | None = None
        if self._slabs:
            ids = self._slabs[0].ids
            if len(self._slabs) > 1:
                ids = torch.cat([slab.ids for slab in self._slabs])
            firsts = [own.start if (own := self._spans.get(r)) else 0 for r in range(len(logits))]
            self.token_ids = RowSelection(firsts, ids).take(ids)

    def wait(self) -> None:
        self._rows = self._download.wait().get("rows", np.empty(0))
        for slab in self._slabs:
            slab.wait()

    def tokens(self, row: int) -> list[Token]:
        if row in self._failures:
            raise self._failures[row]
        logits = None
        if row in self._whole:
            likeliest(scores := self.logits(row))  # which refuses NaN, so that none is reported
            logits = scores.astype("<f4").tobytes()
        places = (divmod(index, MAX_SEQUENCES) for index in self._spans[row])
        return [self._slabs[slab].token(index, logits, self._tokenizer) for slab, index in places]

    def logits(self, row: int) -> Scores:
        scores: Scores = self._rows[self._whole[row]]
        return scores


class _Slab:
    def __init__(
        self, logits: torch.Tensor, requests: list[SampleRequest], vocabulary: int
    ) -> None:
        self._requests = requests
        results: dict[str, torch.Tensor] = {}
        reported = [row for row, request in enumerate(requests) if request.controls.logprobs]
        self._reported = {row: place for place, row in enumerate(reported)}
        if reported:
            rows = RowSelection(reported, logits)
            logprobs = rows.take(logits).log_softmax(1)
        self.ids = results["ids"] = self._sample(logits, vocabulary, results)
        if reported:
            results["logprobs"] = logprobs.gather(1, rows.take(self.ids)[:, None])[:, 0]
            if most := max(requests[row].controls.top_logprobs for row in reported):
                top = logprobs.topk(min(most, logits.shape[1]))
                results["top_logprobs"], results["top_ids"] = top
        self._download = Download(results, logits.device)

    def _sample(
        self, logits: torch.Tensor, vocabulary: int, results: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        requests, scores = self._requests, logits[:, :vocabulary]
        device_ops.edit(logits, requests)
        device_ops.ban_outside(scores, requests)
        results["best"], ids = scores.max(1)
        weighed = {
            row: request
            for row, request in enumerate(requests)
            if request.forced is None
            and (request.controls.sampled_logprobs or request.controls.by_chance)
        }
        self._weighed = {row: place for place, row in enumerate(weighed)}
        if own := list(weighed.values()):
            rows = RowSelection(list(weighed), scores)
            weights = device_ops.weigh(rows.take(scores), rows.take(results["best"]), own)
            drawn = device_ops.race(weights, own).clamp_(max=vocabulary - 1)  # whatever NaN does
            if not all(chances := [request.controls.by_chance for request in own]):
                drawn = drawn.where(upload(np.array(chances), ids.device), rows.take(ids))
            rows.put(ids, drawn)
            if any(request.controls.sampled_logprobs for request in own):
                shares = weights.gather(1, drawn[:, None])[:, 0] / weights.sum(1)
                results["sampled_logprobs"] = shares.log()
        forced = {
            row: request.forced
            for row, request in enumerate(requests)
            if request.forced is not None
        }
        if forced:
            RowSelection(list(forced), ids).put(
                ids, upload(np.array(list(forced.values())), ids.device)
            )
        return ids

    def wait(self) -> None:
        arrays = self._download.wait()
        self._results: dict[str, Any] = {name: array.tolist() for name, array in arrays.items()}

    def token(self, row: int, logits: bytes | None, tokenizer: Tokenizer) -> Token:
        request, results = self._requests[row], self._results
        id = results["ids"][row]
        if request.forced is None:
            if not math.isfinite(best := results["best"][row]):
                raise nothing_allowed() if best < 0 else not_finite()
            if request.controls.sampled_logprobs:
                return Token(id, b"", results["sampled_logprobs"][self._weighed[row]])
        if (place := self._reported.get(row)) is None:
            return Token(id, b"", None, None, logits)
        if math.isnan(logprob := results["logprobs"][place]):
            raise not_finite()
        alternatives = None
        if count := request.controls.top_logprobs:
            top = zip(results["top_ids"][place], results["top_logprobs"][place], strict=True)
            alternatives = [
                Token(other, tokenizer.data(other), max(value, MIN_LOGPROB))
                for other, value in sorted(top, key=lambda pair: (-pair[1], pair[0]))[:count]
                if value > -math.inf
            ]
        return Token(id, b"", max(logprob, MIN_LOGPROB), alternatives, logits)
