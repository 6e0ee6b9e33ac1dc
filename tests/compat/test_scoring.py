"""`echo` and several prompts on `/v1/completions`, and `promptLogprobs`, on the real server."""

import pytest
import torch

from tests.rigs.apis import clients_of, data_lines
from tests.rigs.models import GPT2, reference_of, tokenizer_of
from tests.rigs.server import wait_until

PROMPTS = [f"The {n} cats sat on the mat in Zürich, and then" for n in range(20)]


def right_logprobs(ids):
    with torch.no_grad():
        rows = reference_of(GPT2)(torch.tensor([ids])).logits[0].log_softmax(1)
    return pytest.approx([None, *rows[range(len(ids) - 1), ids[1:]].tolist()], abs=2e-3)


@pytest.fixture
def complete(server):
    with clients_of(server) as clients:
        yield lambda **body: clients.post("completions", model=GPT2, temperature=0, **body)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_several_prompts_are_scored_as_an_evaluation_harness_asks(complete, max_tokens):
    prompts = tokenizer_of(GPT2)(PROMPTS).input_ids
    reply = complete(prompt=prompts, echo=True, logprobs=1, max_tokens=max_tokens).json()
    for index, (ids, choice) in enumerate(zip(prompts, reply["choices"], strict=True)):
        logprobs = choice["logprobs"]
        assert (choice["index"], choice["finish_reason"]) == (index, "length")
        assert choice["text"] == tokenizer_of(GPT2).decode(ids + choice["tokens"])
        assert logprobs["token_logprobs"] == right_logprobs(ids + choice["tokens"])
        assert logprobs["top_logprobs"][0] is None and len(logprobs["top_logprobs"][1]) == 1
        assert logprobs["text_offset"][:2] == [0, 3]
    assert reply["usage"]["total_tokens"] == sum(len(ids) + max_tokens for ids in prompts)


@pytest.mark.parametrize("asked", [{"max_tokens": 3}, {"max_tokens": 0, "logprobs": 0}])
def test_a_stream_of_several_prompts_has_what_the_whole_reply_has(complete, asked):
    body = {"prompt": [PROMPTS[0], [464, 3290]], "n": 2, "echo": True, **asked}
    whole, texts, reasons = complete(**body).json()["choices"], [""] * 4, [None] * 4
    for chunk in data_lines(complete(**body, stream=True).text)[:-1]:
        [choice] = chunk["choices"]
        texts[choice["index"]] += choice["text"]
        reasons[choice["index"]] = choice["finish_reason"]
    assert texts == [choice["text"] for choice in whole] and reasons == ["length"] * 4
    assert texts[1].startswith(PROMPTS[0]) and texts[2].startswith("The dog")
    assert (whole[2]["logprobs"] is None) == ("logprobs" not in asked)


def test_one_bad_prompt_fails_the_request_and_stops_the_others(complete, server):
    reply = complete(prompt=[[464], [10**6]], max_tokens=1000, ignore_eos=True)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "prompt")
    wait_until(lambda: server.load() == (0, 0))


def test_graphql_gives_the_prompts_tokens(server):
    input = {"model": GPT2, "prompt": PROMPTS[0], "promptLogprobs": True, "maxTokens": 0}
    selection = "prompt { tokenId logprob alternatives { tokenId } } choices { text finishReason }"
    reply = server.query("completion", input | {"topLogprobs": 2}, selection)
    ids = tokenizer_of(GPT2)(PROMPTS[0]).input_ids
    assert [token["tokenId"] for token in reply["prompt"]] == ids
    assert [token["logprob"] for token in reply["prompt"]] == right_logprobs(ids)
    assert len(reply["prompt"][1]["alternatives"]) == 2
    assert reply["choices"] == [{"text": "", "finishReason": "LENGTH"}]
    *_, last = server.subscribe("completion", input, "status generation { prompt { tokenId } }")
    assert last["status"] == "DONE" and len(last["generation"]["prompt"]) == len(ids)
