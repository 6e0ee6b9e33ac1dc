import json
import random
from dataclasses import replace

import pytest
import torch

from tests.engine.test_mixed_batch import random_request
from tests.rigs.engine import Rig, completion, ids, load
from tests.rigs.models import SMOL, folder_of
from torchberry.api.formats import ResponseFormat

pytestmark = pytest.mark.parametrize("subject", ["kernel"], indirect=True)
SENTENCE = "The committee met on Tuesday to discuss the harbour, its cranes and a new ferry line. "


def run(model, *requests):
    return Rig(model).tokens_and_steps(*requests)


@pytest.mark.parametrize("seed", range(6))
def test_drafts_change_no_token_and_no_logprob(subject, seed):
    rng = random.Random(seed)
    requests = [random_request(rng, subject.model, valid=True) for _ in range(seed % 3)]
    # Among three likely tokens, a sample often repeats itself and often strays.
    few = [(id, 12) for id in rng.sample(range(256), 3)]
    requests.append(completion([1], logit_bias=few, logprobs=True, max_tokens=150, seed=[seed]))
    drafted, fewer_steps = run(subject.model, *requests)
    plain, steps = run(replace(subject.model, speculates=False), *requests)
    assert drafted == plain
    assert fewer_steps < steps


def test_pages_filled_by_drafts_serve_the_prefix_cache(subject):
    rig, prompt = Rig(subject.model), [5, 6, 7] * 4
    first = rig.complete(prompt, logit_bias=[(5, 9), (6, 9)], min_tokens=70, max_tokens=70)
    request = completion(prompt + ids(first), logprobs=True, max_tokens=3)
    (cached,), (fresh,) = rig.run(request), Rig(subject.model).run(request)
    assert cached.usage.cached_tokens == 80
    assert cached.choices[0].tokens == fresh.choices[0].tokens


def test_forced_tokens_are_scored_sixteen_at_a_time(subject):
    forced = list(range(100, 164))
    ((tokens,),), steps = run(
        subject.model, completion([1], forced_output_tokens=forced, logprobs=True)
    )
    right = subject.logits(forced, [1]).log_softmax(-1)[torch.arange(64), forced]
    assert [token.logprob for token in tokens] == pytest.approx(right.tolist(), abs=1e-3)
    assert steps == 5


@pytest.mark.parametrize("ending", [{"max_tokens": 29}, {"stop": ["ferry"], "max_tokens": 40}])
def test_a_copied_text_takes_few_steps_and_ends_where_it_should(subject, ending):
    model = load(folder_of(SMOL))
    request = completion(SENTENCE * 3 + "The", temperature=0, **ending)
    drafted, fewer_steps = run(model, request)
    plain, steps = run(replace(model, speculates=False), request)
    assert drafted == plain
    assert fewer_steps <= steps / 3


def test_a_schemas_keys_and_spacing_are_drafted(subject):
    fields = {"product_name": "string", "unit_price": "integer", "in_stock": "boolean"}
    fields |= {"is_discounted": "boolean", "warehouse_number": "integer"}
    properties = {name: {"type": kind} for name, kind in fields.items()}
    schema = {"properties": properties, "required": [*fields], "additionalProperties": False}
    shape = ResponseFormat(json_schema=json.dumps(schema | {"type": "object"}))
    request = completion("A pen, in JSON:", temperature=0, max_tokens=80, response_format=shape)
    model = load(folder_of(SMOL))
    drafted, fewer_steps = run(model, request)
    plain, steps = run(replace(model, speculates=False), request)
    assert drafted == plain
    assert fewer_steps <= steps / 2
