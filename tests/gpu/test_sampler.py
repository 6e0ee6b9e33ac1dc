"""The device's sampler, against transformers' filters and against the host's way."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from tests.engine.sampling.test_sampling import random_scores, transformers_probabilities
from tests.rigs.gpu import DEVICE
from torchberry.api.errors import RequestError
from torchberry.engine.sampling import device, device_ops
from torchberry.engine.sampling.device import DeviceSampler
from torchberry.engine.sampling.host import HostSampler
from torchberry.engine.sampling.host_ops import allowed
from torchberry.engine.sampling.interface import SampleRequest
from torchberry.engine.sampling.logits_processors import Edit, Stage
from torchberry.engine.sampling.params import SamplingParams

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)
TOKENIZER = SimpleNamespace(data=lambda id: b"%d" % id)
FILTERS = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([0.05, 0.7, 1.0, 3.0]),
        "top_k": st.sampled_from([-1, 0, 1, 5, 200, 700, 10**6]),
        "top_p": st.sampled_from([0.0, 0.3, 0.9, 1.0]),
        "min_p": st.sampled_from([0.0, 0.05, 1.0]),
    }
)


def sampled(logits, draws, vocabulary=None, kind=DeviceSampler):
    requests = {row: own.copy for row, own in draws.items()}
    return kind(vocabulary or logits.shape[1], TOKENIZER).sample(logits, requests)


def picked(rows, draws, vocabulary=None):
    result = sampled(torch.tensor(np.array(rows), device=DEVICE), draws, vocabulary)
    result.wait()
    return result


def drawn(scores, draws):
    return [token.id for token in picked([scores], {0: draws}).tokens(0)]


@SEEDED
@given(st.lists(FILTERS, min_size=1, max_size=5), st.booleans())
def test_each_rows_filters_leave_the_weights_that_transformers_leaves(fields, ties):
    rows = np.array([random_scores(seed) for seed in range(len(fields))])
    rows = rows.round() if ties else rows
    draws = [SampleRequest(SamplingParams(**each), 0, 0, []) for each in fields]
    scores = torch.tensor(rows, device=DEVICE)
    weights = device_ops.weigh(scores, scores.amax(1), draws).cpu().numpy()
    for row, own, draw in zip(rows, weights, draws, strict=True):
        right = transformers_probabilities(row, draw.controls)
        if ties:  # which transformers breaks in no stated order
            assert np.array_equal(own > 1e-30, allowed(row, draw.controls) & (own > 1e-30))
            own, right = np.sort(own), np.sort(right)
        np.testing.assert_allclose(own / own.sum(), right, atol=1e-5)


@pytest.mark.parametrize("varying", ["seed", "position"])
@pytest.mark.parametrize("fields", [{}, {"top_k": 300, "top_p": 0.8, "min_p": 0.1}])
def test_draws_follow_transformers_distribution(varying, fields):
    scores, controls = random_scores(0, spread=0.7), SamplingParams(temperature=0.9, **fields)
    places = ({"seed": 0, "position": 0, varying: n} for n in range(20000))
    counts = np.bincount(
        drawn(scores, [SampleRequest(controls, **p, edits=[]) for p in places]), None, 700
    )
    right = transformers_probabilities(scores, controls)
    assert counts[right == 0].sum() == 0
    assert chisquare(counts[right > 0], right[right > 0] * 20000).pvalue > 0.001


def test_neighbouring_seeds_and_positions_draw_independently():
    grid = [
        SampleRequest(SamplingParams(), seed, position, [])
        for seed in range(60)
        for position in range(60)
    ]
    ids = np.array(drawn(np.zeros(5, np.float32), grid)).reshape(60, 60)
    for a, b in [(ids[1:], ids[:-1]), (ids[:, 1:], ids[:, :-1]), (ids[1:, :-1], ids[:-1, 1:])]:
        assert chisquare(np.bincount((5 * a + b).flatten(), minlength=25)).pvalue > 0.001


@pytest.mark.parametrize("temperature", [0, 5e-324, 1e-40, 1e-20])
def test_a_tiny_temperature_picks_the_likeliest_token(temperature):
    scores = random_scores(1)
    assert drawn(scores, [SampleRequest(SamplingParams(temperature=temperature), 0, 0, [])]) == [
        scores.argmax()
    ]


def random_draws(rng, vocabulary):
    """One request's. None is left to chance, since the host's random numbers are others."""
    controls = SamplingParams(
        **[{"temperature": 0}, {"greedy": True, "top_p": 0.7}, {"top_p": 0}][rng.integers(3)],
        **[{}, {"logprobs": True, "top_logprobs": int(rng.integers(6))}][rng.integers(2)],
        **[{}, {}, {"logits": True}, {"sampled_logprobs": True}][rng.integers(4)],
    )
    amounts = {Stage.SOURCE_PENALTY: 1.7, Stage.PENALTY: 0.6, Stage.PRESENCE: 1.5}
    amounts |= {Stage.FREQUENCY: 0.8, Stage.BAN: 0, Stage.BIAS: np.float32(rng.normal(size=9) * 9)}
    draws = []
    for _ in range(rng.choice([0, 1, 1, 1, 3])):
        edits = [
            Edit(stage, rng.choice(vocabulary, 9 if stage is Stage.BIAS else 40, stage > 1), amount)
            for stage, amount in sorted(amounts.items())
            if rng.random() < 0.5
        ]
        mask = rng.integers(256, size=13, dtype=np.uint8) if rng.random() < 0.3 else None
        if mask is None and rng.random() < 0.1:
            edits.append(Edit(Stage.ONLY, np.array([17])))
        draws.append(SampleRequest(controls, 0, 0, edits, mask, 5 if rng.random() < 0.1 else None))
    return draws


@pytest.mark.parametrize("seed", range(30))
def test_a_mixed_batch_gets_the_hosts_tokens_and_reports(seed, monkeypatch):
    monkeypatch.setattr(device, "MAX_SEQUENCES", 5)
    rng = np.random.default_rng(seed)
    rows = [random_scores(seed * 100 + row, 100) for row in range(rng.integers(1, 12))]
    draws = {row: random_draws(rng, 91) for row in range(len(rows)) if rng.random() < 0.9}
    result = picked(rows, draws, 91)
    on_host = sampled(torch.tensor(np.array(rows)), draws, 91, HostSampler)
    for row, own in draws.items():
        if not own:
            assert np.array_equal(result.logits(row), rows[row])
            continue
        found, right = result.tokens(row), on_host.tokens(row)
        assert result.token_ids[row] == right[0].id
        for token, twin in zip(found, right, strict=True):
            assert token.logits == twin.logits
            ours, theirs = ([t, *(t.alternatives or [])] for t in (token, twin))
            assert [(t.id, t.data) for t in ours] == [(t.id, t.data) for t in theirs]
            assert [t.logprob for t in ours] == pytest.approx([t.logprob for t in theirs], abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_gives_no_token_fails_alone(temperature):
    rows = np.array([[1, np.nan, 2], [1, 2, 3], [0, 90, 0]], np.float32)
    controls, ban = SamplingParams(temperature=temperature), Edit(Stage.BAN, np.arange(3))
    result = picked(
        rows, {row: [SampleRequest(controls, 0, 0, [ban] * (row == 1))] for row in range(3)}
    )
    with pytest.raises(FloatingPointError):
        result.tokens(0)
    with pytest.raises(RequestError, match="bans"):
        result.tokens(1)
    assert result.tokens(2)[0].id == 1
    assert all(0 <= id < 3 for id in result.token_ids.tolist())  # the next step looks them up


def test_sampling_reads_no_value_from_the_device(monkeypatch):
    """Tensors on torch's meta device have none, so any reading raises."""
    downloads = []
    monkeypatch.setattr(device, "Download", lambda tensors, _: downloads.extend(tensors.values()))
    rng = np.random.default_rng(0)
    draws = {row: random_draws(rng, 91) for row in range(60)}
    sampled(torch.empty((60, 100), device="meta"), draws, 91)
    downloads.clear()
    plain = {row: [SampleRequest(SamplingParams(top_p=0.9), 0, 0, [])] for row in range(60)}
    sampled(torch.empty((60, 100), device="meta"), plain, 91)
    assert [tensor.shape for tensor in downloads] == [(60,), (60,)]


def test_a_row_whose_requests_cannot_be_made_fails_alone():
    requests = {0: lambda: 1 / 0, 1: lambda: [SampleRequest(SamplingParams(), 0, 0, [])]}
    logits = torch.tensor([[0.0, 90], [0, 90]], device=DEVICE)
    result = DeviceSampler(2, TOKENIZER).sample(logits, requests)
    result.wait()
    with pytest.raises(ZeroDivisionError):
        result.tokens(0)
    assert result.tokens(1)[0].id == 1
