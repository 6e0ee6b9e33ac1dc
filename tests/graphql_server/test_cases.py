"""cases.json: small inputs with their right values, from transformers in float32."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

from tests.rigs.models import SMOL, reference_of
from tests.rigs.server import CHUNK, WHOLE, ErrorResponse

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())
INFO = "tokensInfo { count tokens { tokenId } }"
CALLS = "toolCalls { name arguments }"


def expand(value):
    if isinstance(value, list):
        return [expand(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "$repeat" in value:
        return value["$repeat"][0] * value["$repeat"][1]
    if "$embeddingRows" in value:
        return (
            reference_of(SMOL)
            .get_input_embeddings()
            .weight[value["$embeddingRows"]]
            .flatten()
            .tolist()
        )
    return {key: expand(each) for key, each in value.items()}


def fold(chunks):
    """Builds the whole result as a page would: `text.slice(0, offset) + delta`."""
    choices = {}
    for chunk in chunks:
        choice = choices.setdefault(chunk["index"], {"text": "", "tokens": []})
        kept = choice["text"].encode("utf-16-le")[: 2 * chunk["offset"]].decode("utf-16-le")
        assert kept == choice["text"]
        choice.update(text=kept + chunk["delta"], finishReason=chunk["finishReason"])
        choice["score"] = chunk["generation"]["choices"][chunk["index"]]["score"]
        choice["toolCalls"] = chunk["toolCalls"]
        choice["tokens"] += chunk["tokens"]
        assert chunk["text"] == choice["text"]
    assert [chunk["status"] == "DONE" for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    return {"choices": [choices[index] for index in sorted(choices)], "usage": chunks[-1]["usage"]}


def observe(server, kind, field, input):
    if field == "tokenCount":
        if kind == "query":
            infos = server.query(field, input, INFO)["tokensInfo"]
        else:
            infos = [chunk["tokensInfo"] for chunk in server.subscribe(field, input, INFO)]
        return {
            "counts": [info["count"] for info in infos],
            "promptTokenIds": [[token["tokenId"] for token in info["tokens"]] for info in infos],
        }
    if kind == "query":
        result = server.query(field, input, f"{WHOLE} choices {{ {CALLS} }}")
    else:
        selection = f"{CHUNK} {CALLS} generation {{ choices {{ score }} }}"
        result = fold(list(server.subscribe(field, input, selection)))
    first, texts = result["choices"][0], [choice["text"] for choice in result["choices"]]
    schemas = {tool["name"]: tool["parameters"] for tool in input.get("tools", [])}
    for call in first["toolCalls"]:
        jsonschema.validate(json.loads(call["arguments"]), schemas[call["name"]])
    return {
        "toolNames": [call["name"] for call in first["toolCalls"]],
        "texts": texts,
        "distinct": len(set(texts)) == len(texts),
        "scores": [choice["score"] for choice in result["choices"]],
        "logprobs": [token["logprob"] for token in first["tokens"]],
        "text": first["text"],
        "finishReason": first["finishReason"],
        "tokenIds": [token["tokenId"] for token in first["tokens"]],
        "promptTokens": result["usage"]["promptTokens"],
        "completionTokens": result["usage"]["completionTokens"],
    }


@pytest.mark.parametrize("kind", ["query", "subscription"])
@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_case(server, case, kind):
    arguments, expected = (server, kind, case["field"], expand(case["input"])), case["expect"]
    try:
        seen = observe(*arguments)
    except ErrorResponse as refusal:
        seen = {"error": refusal.extensions["code"]}
    if "repeatable" in expected:
        seen["repeatable"] = observe(*arguments) == seen
    if "excludes" in expected:
        seen["excludes"] = [text for text in expected["excludes"] if text not in seen["text"]]
    if "matches" in expected and re.fullmatch(expected["matches"], seen["text"]):
        seen["matches"] = expected["matches"]
    if "validJson" in expected:
        schema = case["input"]["responseFormat"]["jsonSchema"]
        judge = jsonschema.Draft202012Validator(schema)
        seen["validJson"] = all(judge.is_valid(json.loads(text)) for text in seen["texts"])
    numbers = expected.keys() & {"scores", "logprobs"}
    expected = expected | {key: pytest.approx(expected[key], abs=0.06) for key in numbers}
    assert {key: seen.get(key) for key in expected} == expected, case["why"]
