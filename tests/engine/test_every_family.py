import random

import pytest
import torch

from tests.rigs.engine import Rig, completion, ids, load
from tests.rigs.families import MODELS
from tests.rigs.models import save_tiny_model
from torchberry.api.controls import Beams

ONE_OF_EACH = {model_type: name for name, (model_type, _) in reversed(MODELS.items())}
PROMPT = random.Random(0).choices(range(256), k=150)


@pytest.mark.parametrize("name", ONE_OF_EACH.values())
def test_a_seeded_request_gives_the_same_tokens_whatever_befalls_it(tmp_path, name):
    model_type, changes = MODELS[name]
    save_tiny_model(tmp_path, model_type, torch.bfloat16, **changes)
    model, lengths = load.__wrapped__(tmp_path, threads=1), {"min_tokens": 70, "max_tokens": 70}
    request = completion(PROMPT, seed=[7], n=2, logprobs=True, **lengths)

    def tokens(result):
        return [[(token.id, token.logprob) for token in each.tokens] for each in result.choices]

    rig = Rig(model)
    (alone,), (again,) = rig.run(request), rig.run(request)
    assert (alone.usage.cached_tokens, again.usage.cached_tokens >= 128) == (0, True)
    others = [completion(PROMPT[:length] + [1] * 9, **lengths) for length in (3, 70, 140)]
    in_a_crowd = Rig(model).run(*others, request)[-1]

    rig = Rig(model)
    preempted = rig.start(request)
    for steps in (1, 4, 50):
        for _ in range(steps):
            rig.batcher.step()
        rig.batcher.scheduler.preempt_all()
    assert 0 < len(ids(preempted)) < 70
    rig.finish()

    dying, rig = Rig(model), Rig(model)
    resumed = dying.start(request)
    while len(ids(resumed)) < 30:
        dying.batcher.step()
    rig.start(request, resumed)
    rig.finish()
    assert [tokens(each) for each in (again, in_a_crowd, preempted, resumed)] == [tokens(alone)] * 4


@pytest.mark.parametrize("kernel", [None, "torch"])
@pytest.mark.parametrize("name", ["qwen3.5", "lfm2", "gemma4-small", "mistral-window"])
def test_beams_past_a_window_or_through_a_state_are_those_of_transformers(tmp_path, name, kernel):
    model_type, changes = MODELS[name]
    changes = changes | {key: 257 for key in ("vocab_size", *changes) if key.startswith("vocab")}
    reference = save_tiny_model(tmp_path, model_type, **changes)
    prompt, fixed = (
        torch.tensor([PROMPT[:75]]),
        {"min_new_tokens": 24, "max_new_tokens": 24},
    )
    right = reference.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        num_beams=3,
        **fixed,
    )
    rig = Rig(load.__wrapped__(tmp_path, kernel=kernel, threads=1))
    beams = Beams(width=3, compat_pre_normalization=True, compat_no_post_normalization=True)
    found = rig.complete(PROMPT[:75], beams=beams, min_tokens=24, max_tokens=24)
    assert ids(found) == right[0, 75:].tolist()
