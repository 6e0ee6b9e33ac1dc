"""The controls that the gateway or the schema has a part in."""

import base64
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.rigs.models import GPT2, SMOL, reference_of, tokenizer_of
from tests.rigs.server import ErrorResponse, wait_until

MANUAL = Path(__file__).parents[2] / "docs" / "controls.md"


def test_a_timeout_keeps_the_text_so_far_and_frees_the_engine(server):
    # Every token may begin the stop, so the text arrives only if what is held back is let out.
    input = {
        "prompt": "a",
        "logitBias": [{"tokenId": 81, "bias": 100}],
        "timeoutSeconds": 1.5,
        "n": 2,
    }
    input["stop"] = ["a" * 255 + "b"]
    chunks = list(server.subscribe("completion", input))
    for choice in [*server.query("completion", input)["choices"]]:
        assert choice["finishReason"] == "TIMEOUT"
        assert choice["text"] == "a" * len(choice["tokens"]) != ""
    assert [chunk["finishReason"] for chunk in chunks].count("TIMEOUT") == 2
    assert (
        len("".join(chunk["delta"] for chunk in chunks)) == chunks[-1]["usage"]["completionTokens"]
    )
    wait_until(lambda: server.load() == (0, 0), seconds=5)


@pytest.mark.parametrize("more", [{}, {"beams": {"width": 2}}])
def test_a_tiny_timeout_ends_with_nothing(server, more):
    (choice,) = server.query("completion", {"prompt": "a", "timeoutSeconds": 1e-9, **more})[
        "choices"
    ]
    assert (choice["text"], choice["finishReason"]) == ("", "TIMEOUT")


def test_a_huge_timeout_is_none(server):
    input = {"prompt": "a", "maxTokens": 2, "minTokens": 2, "timeoutSeconds": 1e300}
    assert server.query("completion", input)["choices"][0]["finishReason"] == "LENGTH"


def test_a_soft_prompt_works_again_by_its_id_at_any_position(server):
    def complete(prompt, start, model=None, **soft):
        input = {"prompt": prompt, "model": model, "maxTokens": 1, "temperature": 0}
        input["softPrompts"] = [{"start": start, "end": start + 1, **soft}]
        result = server.query("completion", input, "softPromptIds choices { text }")
        return result["choices"][0]["text"], result["softPromptIds"]

    (japan,) = tokenizer_of(SMOL).encode(" Japan")
    vector = reference_of(SMOL).get_input_embeddings().weight[japan].tolist()
    text, (id,) = complete("The capital of France is", 3, embeddings=vector)
    assert text == " Tokyo"
    assert complete("The capital city of Peru is", 4, softPromptId=id) == (" Tokyo", [id])
    for unknown in ({"softPromptId": "1"}, {"softPromptId": id, "model": "distilgpt2"}):
        with pytest.raises(ErrorResponse, match="SOFT_PROMPT_NOT_FOUND"):
            complete("a", 0, **unknown)
    with pytest.raises(ErrorResponse, match="576 values for 2 positions"):
        complete("a b", 0, softPromptId=id, end=2)


def test_more_logits_than_a_reply_holds_arrive_whole_and_in_order(server):
    input = {"model": "distilgpt2", "prompt": "Hello", "minTokens": 40, "maxTokens": 40, "n": 2}
    input |= {"logits": True, "logprobs": True, "topLogprobs": 2}
    selection = "index tokens { tokenId logits alternatives { tokenId text } }"
    chunks = list(server.subscribe("completion", input, selection))
    tokens = [token for chunk in chunks if chunk["index"] == 1 for token in chunk["tokens"]]
    ids = tokenizer_of(GPT2).encode("Hello") + [token["tokenId"] for token in tokens]
    with torch.no_grad():
        right = reference_of(GPT2)(torch.tensor([ids[:-1]])).logits[0]
    rows = [np.frombuffer(base64.b64decode(token["logits"]), "<f4") for token in tokens]
    np.testing.assert_allclose(rows, right, atol=2e-3)
    assert max(len(chunk["tokens"]) for chunk in chunks) == 1
    best = right[0].topk(2).indices.tolist()
    assert tokens[0]["alternatives"] == [
        {"tokenId": id, "text": tokenizer_of(GPT2).decode(id)} for id in best
    ]


def test_128_choices_stream_to_their_ends(server):
    input = {"prompt": "Once upon a time", "n": 128, "minTokens": 3, "maxTokens": 3, "seed": [1]}
    chunks = list(server.subscribe("completion", input))
    ended = {chunk["index"]: chunk["text"] for chunk in chunks if chunk["finishReason"]}
    assert ended == {c["index"]: c["text"] for c in server.query("completion", input)["choices"]}
    assert (len(ended), chunks[-1]["usage"]["completionTokens"]) == (128, 384)


@pytest.mark.parametrize(
    "example",
    re.findall(r"```graphql\n(.*?)```", MANUAL.read_text(), re.S),
    ids=lambda text: text.split()[1],
)
def test_an_example_of_the_manual_runs_and_says_what_the_manual_says(server, example):
    result = server.ask(example)
    told = re.findall(r'^# "(.*)"$', example, re.M)
    assert told == [choice["text"] for choice in result["choices"]]
