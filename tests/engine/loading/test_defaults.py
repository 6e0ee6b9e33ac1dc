"""A model's own end tokens and sampling."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.rigs.chat import chat
from tests.rigs.engine import Rig, completion, ids, load
from tests.rigs.models import SMOL, folder_of, variant
from torchberry.api.controls import Beams, BeamSearchType
from torchberry.api.events import FinishReason
from torchberry.api.requests import Message, Role

CAT = [
    Message(Role.USER, "My cat is Pip."),
    Message(Role.ASSISTANT, "Nice cat."),
    Message(Role.USER, "What is my cat called?"),
]
TURN = "<|im_start|>user\nSay hi.<|im_end|>\n"
PROMPT = [3, 9, 27]
RECOMMENDED = {"temperature": 0.6, "top_p": 0.7, "top_k": 40, "repetition_penalty": 1.3}


@pytest.mark.parametrize("tokenizers_end", ["<|im_end|>", "<|endoftext|>"])
def test_a_chat_ends_with_its_turn_whatever_the_configs_say(tmp_path, tokenizers_end):
    stale, end = {"eos_token_id": 0}, {"eos_token": tokenizers_end}
    files = {"tokenizer_config": end, "special_tokens_map": end}
    folder = variant(folder_of(SMOL), tmp_path, config=stale, generation_config=stale, **files)
    model = load.__wrapped__(folder)
    [choice] = Rig(model).run(chat(CAT, temperature=0, max_tokens=30))[0].choices
    assert (choice.text, choice.finish_reason) == ("My cat is called Pip.", FinishReason.STOP)
    # A completion is no turn.
    assert model.defaults.eos_tokens == ([0, 2] if tokenizers_end == "<|im_end|>" else [0])


@pytest.mark.parametrize(
    ("prompt", "fields", "text"),
    [
        (TURN, {"stop": ["<|im_start|>"]}, ""),
        (TURN, {"stop": ["<|im_start|>assistant"]}, ""),
        (TURN, {"extra_eos_tokens": [1]}, ""),
        (
            TURN + "<|im_start|>assistant\nHi there",
            {"stop": ["<|im_end|>"], "ignore_eos": True},
            None,
        ),
    ],
)
def test_a_stop_can_be_a_special_token(prompt, fields, text):
    rig = Rig(load(folder_of(SMOL)))
    [choice] = rig.complete(prompt, temperature=0, max_tokens=60, **fields).choices
    if text is None:
        text = rig.complete(prompt, temperature=0, max_tokens=60).choices[0].text
    assert (choice.text, choice.finish_reason) == (text, FinishReason.STOP)


@pytest.fixture(scope="module")
def recommending(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recommending")
    return variant(tiny_folder, folder, generation_config=RECOMMENDED | {"do_sample": True})


def test_with_no_fields_tokens_are_drawn_as_transformers_draws_them(recommending):
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    reference = AutoModelForCausalLM.from_pretrained(recommending)
    right = reference.generate(torch.tensor([PROMPT]), **options).scores[0][0].log_softmax(-1)
    result = Rig(load(recommending)).complete(
        PROMPT, max_tokens=1, n=128, logprobs=True, sampled_logprobs=True
    )
    tokens = [choice.tokens[0] for choice in result.choices]
    assert len({token.id for token in tokens}) > 1
    np.testing.assert_allclose(
        [t.logprob for t in tokens], right[[t.id for t in tokens]], atol=1e-3
    )


@pytest.mark.parametrize(
    ("asked", "same_as"),
    [
        ({"temperature": 1}, RECOMMENDED | {"temperature": 1}),
        ({"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}, {}),
        ({"beams": Beams(width=3)}, {"beams": Beams(width=3), "repetition_penalty": 1.3}),
    ],
)
def test_a_requests_own_fields_win(recommending, tiny_folder, asked, same_as):
    found = Rig(load(recommending)).complete(PROMPT, max_tokens=20, **asked)
    assert (
        ids(found) == ids(Rig(load(tiny_folder)).complete(PROMPT, max_tokens=20, **same_as)) != []
    )


def test_a_model_that_asks_for_no_sampling_is_greedy_until_asked(tiny_folder, tmp_path):
    stated = {"do_sample": False, "top_p": 7}  # which is out of range, and passed over
    rig = Rig(load(variant(tiny_folder, tmp_path, generation_config=stated)))
    sampled = {"beams": Beams(width=2, type=BeamSearchType.STOCHASTIC)}
    for asked, same_as in (({}, {"temperature": 0}), (sampled, sampled)):
        [right] = Rig(load(tiny_folder)).run(completion(PROMPT, max_tokens=9, **same_as))
        assert ids(rig.complete(PROMPT, max_tokens=9, **asked)) == ids(right) != []
