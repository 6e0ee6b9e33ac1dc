"""Keys, through the real TorchServe."""

import uuid

import pytest

from tests.rigs.server import WHOLE, ErrorResponse, operation, wait_until

FIND = f"query ($key: ID!) {{ generation(key: $key) {{ {WHOLE} }} }}"
CANCEL = f"mutation ($key: ID!) {{ cancelGeneration(key: $key) {{ {WHOLE} }} }}"


@pytest.fixture
def key():
    return str(uuid.uuid4())


def test_a_repeated_mutation_gives_the_same_sample(server, key):
    input = {"key": key, "prompt": "Once", "minTokens": 12, "maxTokens": 12, "n": 2}
    first = server.post(operation("mutation", "completion", input, WHOLE))
    assert first == server.query("completion", input) == server.ask(FIND, key=key)
    with pytest.raises(ErrorResponse) as refusal:
        server.query("completion", input | {"n": 1})
    assert refusal.value.extensions == {"code": "KEY_CONFLICT", "field": "key"}


def test_it_outlives_its_connection_until_it_is_cancelled(server, key):
    stream = server.subscribe("completion", {"key": key, "prompt": "Once", "minTokens": 8000})
    seen = next(chunk for chunk in stream if chunk["tokens"])["text"]
    stream.close()
    written = server.ask(FIND, key=key)["usage"]["completionTokens"]
    wait_until(lambda: server.ask(FIND, key=key)["usage"]["completionTokens"] > written + 20)
    cancelled = server.ask(CANCEL, key=key)
    assert cancelled["status"] == cancelled["choices"][0]["finishReason"] == "CANCELLED"
    assert cancelled["choices"][0]["text"].startswith(seen)
    wait_until(lambda: server.load() == (0, 0), seconds=5)
    assert server.ask(FIND, key=key) == cancelled


def test_a_stop_that_overtakes_its_start_leaves_nothing_to_generate(server, key):
    assert server.ask(CANCEL, key=key) is None
    (chunk,) = server.subscribe("completion", {"key": key, "prompt": "Once"})
    assert (chunk["finishReason"], chunk["usage"]["totalTokens"]) == ("CANCELLED", 0)


def test_a_prompt_that_the_worker_refuses_binds_no_key(server, key):
    with pytest.raises(ErrorResponse) as refusal:
        server.query("completion", {"key": key, "prompt": "a", "maxTokens": 9000})
    assert refusal.value.extensions["code"] == "CONTEXT_LENGTH_EXCEEDED"
    assert server.query("completion", {"key": key, "prompt": "a", "maxTokens": 1})["choices"]
