import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.rigs.engine import ids


@pytest.mark.parametrize("subject", ["kernel"], indirect=True)
@pytest.mark.parametrize("greedy", [False, True])
def test_a_sampled_logprob_is_taken_after_the_filters(subject, greedy):
    filters = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}
    result = subject.complete(sampled_logprobs=True, greedy=greedy, **filters)
    scores = subject.logits(ids(result))[:, : subject.model.vocabulary]
    for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(20), TopPLogitsWarper(0.8)):
        scores = warper(None, scores)
    right = scores.log_softmax(-1)[torch.arange(len(scores)), ids(result)]
    logprobs = [token.logprob for token in result.choices[0].tokens]
    assert logprobs == pytest.approx(right.tolist(), abs=2e-3)
    assert (ids(result) == scores.argmax(-1).tolist()) == greedy
