"""The sampling kernel draws the host's tokens, which other tests hold to transformers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.engine.sampling.test_sampling import random_scores
from tests.rigs.gpu import DEVICE
from torchberry.api.errors import RequestError
from torchberry.engine.cache.sequence import Sequence
from torchberry.engine.sampling import device, device_kernel, token_counts
from torchberry.engine.sampling.device import DeviceSampler
from torchberry.engine.sampling.host import HostSampler
from torchberry.engine.sampling.interface import SampleRequest
from torchberry.engine.sampling.logits_processors import Edits
from torchberry.engine.sampling.params import SamplingParams

TOKENIZER = SimpleNamespace(data=lambda id: b"%d" % id)
TEXT = Sequence([0])
FILTERS = {
    "temperature": [0, 5e-324, 0.05, 0.7, 0.7, 1.0, 1.0, 3.0, 3.0],
    "top_k": [-1, 0, 0, 1, 5, 200, 600, 10**6],
    "top_p": [0.0, 0.3, 0.9, 1.0],
    "min_p": [0.0, 0.0, 0.05, 1.0],
}


def pick(rng, options):
    return options[rng.integers(len(options))]


def sampled(sampler, rows, requests):
    result = sampler.sample(torch.tensor(np.array(rows), device=DEVICE), requests)
    result.wait()
    return result


def assert_are_the_hosts(sampler, rows, requests):
    result = sampled(sampler, rows, requests)
    on_host = sampled(HostSampler(sampler.vocabulary, TOKENIZER), rows, requests)
    for row, own in requests.items():
        if not own:
            assert np.array_equal(result.logits(row), rows[row])
            continue
        found, right = result.tokens(row), on_host.tokens(row)
        assert result.token_ids[row] in [token.id for token in right]
        for token, twin in zip(found, right, strict=True):
            assert token.logits == twin.logits
            ours, theirs = ([t, *(t.alternatives or [])] for t in (token, twin))
            assert [(t.id, t.data) for t in ours] == [(t.id, t.data) for t in theirs]
            assert [t.logprob for t in ours] == pytest.approx([t.logprob for t in theirs], abs=1e-4)
    return result


@pytest.mark.parametrize("seed", range(8))
def test_any_filters_and_any_seed_give_the_hosts_token(seed, monkeypatch):
    """Over several chunks. Some rows have ties, and some are mostly banned."""
    monkeypatch.setattr(device_kernel, "MAX_CHUNK", 512)
    rng, rows, requests = np.random.default_rng(seed), [], {}
    for row in range(12):
        scores = random_scores(100 * seed + row, 1300)
        scores[rng.random(1300) < pick(rng, [0, 0.5, 0.99])] = -np.inf
        rows.append(scores.round() if rng.random() < 0.3 else scores)
        controls = SamplingParams(**{name: pick(rng, own) for name, own in FILTERS.items()})
        chance = int(rng.integers(2**64, dtype=np.uint64)), int(rng.integers(10**5))
        requests[row] = [SampleRequest(controls, *chance, TEXT)]
    assert_are_the_hosts(DeviceSampler(1300, TOKENIZER, DEVICE), rows, requests)


def random_requests(rng, vocabulary):
    """One task's."""
    controls = SamplingParams(
        **pick(rng, [{"temperature": 0}, {"greedy": True, "top_p": 0.7}, {"top_p": 0.5}]),
        **pick(rng, [{}, {"logprobs": True, "top_logprobs": int(rng.integers(6))}]),
        **pick(rng, [{}, {}, {"logits": True}, {"sampled_logprobs": True}]),
        repetition_penalty=pick(rng, [1, 0.6, 3]),
        presence_penalty=pick(rng, [0, -1.5]),
        frequency_penalty=pick(rng, [0, -0.8]),
        encoder_repetition_penalty=1.7,
    )
    text, requests = Sequence(rng.integers(vocabulary, size=70).tolist()), []
    for seed in range(pick(rng, [0, 1, 1, 1, 3])):
        biased, source, banned = (rng.choice(vocabulary, pick(rng, [0, 30]), False) for _ in "123")
        mask = rng.integers(256, size=13, dtype=np.uint8) if rng.random() < 0.3 else None
        only = 17 if mask is None and rng.random() < 0.1 else None
        edits = Edits(biased, np.float32(rng.normal(size=len(biased)) * 9), source, banned, only)
        forced = 5 if rng.random() < 0.1 else None
        requests.append(SampleRequest(controls, seed, 50, text, edits, mask, forced))
    return requests


@pytest.mark.parametrize("seed", range(15))
def test_a_mixed_batch_gets_the_hosts_tokens_and_reports(seed):
    rng = np.random.default_rng(seed)
    rows = [random_scores(seed * 100 + row, 100) for row in range(rng.integers(1, 12))]
    requests = {row: random_requests(rng, 91) for row in range(len(rows)) if rng.random() < 0.9}
    assert_are_the_hosts(DeviceSampler(91, TOKENIZER, DEVICE, max_sequences=5), rows, requests)


def test_penalties_follow_histories_that_grow_sit_out_and_lose_their_slots():
    rng, sampler = np.random.default_rng(0), DeviceSampler(12, TOKENIZER, DEVICE, max_sequences=3)
    controls = SamplingParams(temperature=0, repetition_penalty=1.5, frequency_penalty=0.9)
    texts = [Sequence(rng.integers(12, size=4).tolist()) for _ in range(5)]
    for step in range(25):
        running = [texts[index] for index in rng.choice(5, 3, replace=False)]
        rows = [random_scores(10 * step + row, 12) for row in range(3)]
        asked = [[SampleRequest(controls, 0, len(each.tokens) - 4, each)] for each in running]
        result = assert_are_the_hosts(sampler, rows, dict(enumerate(asked)))
        for row, text in enumerate(running):
            text.tokens += [result.tokens(row)[0].id] * int(rng.integers(1, 3))


def test_a_penalty_sends_the_device_only_the_new_token(monkeypatch):
    sampler, text, sent = DeviceSampler(12, TOKENIZER, DEVICE), Sequence([3] * 5000), []
    controls, upload = SamplingParams(repetition_penalty=2), token_counts.upload
    sampled(sampler, [np.zeros(12, np.float32)], {0: [SampleRequest(controls, 0, 0, text)]})
    text.tokens.append(7)
    monkeypatch.setattr(token_counts, "upload", lambda ids, to: sent.extend(ids) or upload(ids, to))
    sampled(sampler, [np.zeros(12, np.float32)], {0: [SampleRequest(controls, 0, 1, text)]})
    assert len(sent) == 1


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_gives_no_token_fails_alone(temperature):
    rows = np.array([[1, np.nan, 2], [1, 2, 3], [0, 90, 0]], np.float32)
    controls = SamplingParams(temperature=temperature, repetition_penalty=2)
    edits = [Edits(banned=np.arange(3 * (row == 1))) for row in range(3)]
    requests = {row: [SampleRequest(controls, 0, 0, Sequence([1]), edits[row])] for row in range(3)}
    result = sampled(DeviceSampler(3, TOKENIZER, DEVICE), rows, requests)
    with pytest.raises(FloatingPointError):
        result.tokens(0)
    with pytest.raises(RequestError, match="bans"):
        result.tokens(1)
    assert result.tokens(2)[0].id == 1
    assert all(0 <= id < 3 for id in result.token_ids.tolist())  # the next step looks them up


def test_sampling_reads_no_value_from_the_device(monkeypatch):
    """Tensors on torch's meta device have none, so any reading raises."""
    downloads, logits = [], torch.empty((60, 100), device="meta")
    monkeypatch.setattr(device, "Download", lambda tensors, _: downloads.extend(tensors.values()))
    monkeypatch.setattr(device_kernel, "sample", lambda *_: None)
    rng, sampler = np.random.default_rng(0), DeviceSampler(91, TOKENIZER, logits.device)
    sampler.sample(logits, {row: random_requests(rng, 91) for row in range(60)})
    downloads.clear()
    plain = SampleRequest(SamplingParams(top_p=0.9), 0, 0, TEXT)
    sampler.sample(logits, {row: [plain] for row in range(60)})
    assert [tensor.shape for tensor in downloads] == [(60,)]
