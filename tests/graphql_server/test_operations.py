import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rigs.models import GPT2, SMOL, T5, folder_of, tokenizer_of
from tests.rigs.server import ErrorResponse, operation, wait_until

ENDLESS = {"prompt": "Once", "minTokens": 8000}
HI = [{"role": "USER", "content": "Hi"}]


def test_models_and_health(server):
    models = server.ask("{ models { name version ready isDefault contextLength supportsChat } }")
    assert [list(model.values()) for model in models] == [
        ["SmolLM2-135M-Instruct", folder_of(SMOL).name[:12], True, True, 8192, True],
        ["distilgpt2", folder_of(GPT2).name[:12], True, False, 1024, False],
        ["flan-t5-small", folder_of(T5).name[:12], True, False, 512, False],
    ]
    assert server.ask("{ health { ready } }") == {"ready": True}
    assert server.http.get(server.url.replace("graphql", "health")).status_code == 200


@pytest.mark.parametrize("model", [None, "", SMOL, "SmolLM2-135M-Instruct@{version}", f" {SMOL}\n"])
def test_a_model_answers_to_all_its_names_and_null_is_unset(server, model):
    input = {
        "model": model and model.format(version=folder_of(SMOL).name[:12]),
        "messages": HI,
        "maxTokens": 1,
        "topK": None,
        "stop": None,
        "seed": None,
    }
    assert server.query("chat", input)["model"] == "SmolLM2-135M-Instruct"


def test_a_drawn_seed_is_returned_and_reproduces_its_choice(server):
    input = {"prompt": "Once upon a time", "minTokens": 16, "maxTokens": 16}
    first, second = (server.query("completion", input)["choices"] for _ in range(2))
    assert first[0]["text"] != second[0]["text"]
    for seed in (first[0]["seed"], int(first[0]["seed"])):
        assert server.query("completion", input | {"seed": [seed]})["choices"] == first


def test_the_largest_seed_makes_the_round_trip(server):
    input = {"prompt": "a", "maxTokens": 1, "seed": str(2**64 - 1)}
    assert server.query("completion", input)["choices"][0]["seed"] == str(2**64 - 1)


def test_a_long_text_is_counted_whole_and_detokenized_again(server):
    text = "Çà et là 🍓 , n't <|im_end|>\r\n" * 3000
    selection = "totalTokens contextLength tokensInfo { tokens { tokenId bytes } }"
    count = server.query("tokenCount", {"prompts": [text, "a"]}, selection)
    tokens = count["tokensInfo"][0]["tokens"]
    ids = [token["tokenId"] for token in tokens]
    assert ids == tokenizer_of(SMOL).encode(text)
    assert (count["totalTokens"], count["contextLength"]) == (len(ids) + 1, 8192)
    assert b"".join(base64.b64decode(token["bytes"]) for token in tokens) == text.encode()
    assert server.ask("query ($ids: [Int!]!) { detokenize(tokenIds: $ids) }", ids=ids) == text


@pytest.mark.parametrize(
    ("field", "input", "at_fault"),
    [
        ("completion", {}, "prompt"),
        ("completion", {"prompt": "a", "tokens": [1]}, "prompt"),
        ("completion", {"prompt": "half \ud83c"}, "prompt"),
        ("completion", {"prompt": "a" * 1_000_001}, "prompt"),
        ("completion", {"tokens": []}, "tokens"),
        ("completion", {"tokens": [-1]}, "tokens"),
        *(
            ("completion", {"prompt": "a", name: value}, name)
            for name, values in {
                "maxTokens": [0, 2**31, "many"],
                "minTokens": [-1],
                "stop": [[""], ["a"] * 65, ["a" * 257], ["\udc00"]],
                "temperature": [-0.1, float("nan"), float("inf")],
                "topK": [-2],
                "topP": [1.1, -0.1],
                "minP": [1.1],
                "maxTotalTokens": [1],
                "minTotalTokens": [-1],
                "timeoutSeconds": [-1],
                "stopTokens": [[[]], [[49152]], [[1] * 257]],
                "eosTokens": [[-1]],
                "n": [0, 129],
                "repetitionPenalty": [0, 1e-300, 1e300],
                "encoderRepetitionPenalty": [0.5, 1.5],
                "frequencyPenalty": [2.1],
                "presencePenalty": [-2.1],
                "noRepeatNgram": [-1],
                "encoderNoRepeatNgram": [-1, 2],
                "logitBias": [[{"tokenId": 1, "bias": 101}], [{"tokenId": 1, "bias": 1}] * 2],
                "badWords": [[""], ["\ud83c"]],
                "badWordTokens": [[[]], [[1, -1]]],
                "forcedOutputTokens": [[49152]],
                "topLogprobs": [1, -1],
                "beams": [
                    {"width": 0},
                    {"width": 32},
                    {"width": 2, "lengthPenalty": 1e300},
                    {"width": 2, "compatNoPostNormalization": True},
                    {"width": 2, "type": "STOCHASTIC", "lengthPenalty": 2},
                    {"width": 2, "type": "STOCHASTIC", "earlyStopping": True},
                ],
                "positionIds": [[-1], [0, 1]],
                "generationOffset": [-1],
                "replaceEmbeddings": [
                    [{"position": 0, "embedding": [0] * 575}],
                    [{"position": 1, "embedding": [0] * 576}],
                    [{"position": -1, "embedding": [0] * 576}],
                    [{"position": 0, "embedding": [1e39] * 576}],
                    [{"position": 0, "embedding": [0] * 576}] * 2,
                ],
                "softPrompts": [
                    [{"start": 0, "end": 1}],
                    [{"start": 0, "end": 1, "embeddings": [0] * 576, "softPromptId": "1"}],
                    [{"start": 0, "end": 0, "embeddings": []}],
                    [{"start": 0, "end": 1, "embeddings": []}],
                    [{"start": 0, "end": 2**31 - 1, "embeddings": [0] * 576}],
                    [{"start": 0, "end": 1, "embeddings": [0] * 576}] * 2,
                ],
                "seed": [["1", "2"], [-1], [2**53], [str(2**64)], [1.5], [True], ["x"]],
            }.items()
            for value in values
        ),
        ("completion", {"prompt": "a", "minTokens": 3, "maxTokens": 2}, "minTokens"),
        *(
            ("completion", {"prompt": "a b c", **others, name: value}, name)
            for others, name, value in [
                ({}, "maxTotalTokens", 3),
                ({"maxTokens": 2}, "maxTotalTokens", 9),
                ({"minTokens": 2}, "minTotalTokens", 9),
                ({"maxTokens": 2}, "minTotalTokens", 9),
                ({"maxTokens": 2}, "forcedOutputTokens", [1, 2, 3]),
                ({"forcedOutputTokens": [1]}, "n", 2),
                ({"forcedOutputTokens": [1]}, "beams", {"width": 2}),
                ({"n": 3}, "seed", [1, 2]),
                ({"beams": {"width": 2}, "n": 2}, "seed", [1, 2]),
                ({"beams": {"width": 2}}, "n", 3),
                ({"beams": {"width": 2}}, "stop", ["x"]),
                ({"beams": {"width": 2}}, "logits", True),
                ({"beams": {"width": 2}}, "temperature", 0.5),
                ({"beams": {"width": 2}}, "topK", 5),
                ({"beams": {"width": 2}}, "topP", 0.5),
                ({"beams": {"width": 2, "type": "NAIVE_SAMPLING"}}, "temperature", 0),
                ({"model": "flan-t5-small"}, "maxTotalTokens", 20),
                ({"model": "flan-t5-small"}, "minTotalTokens", 20),
                ({"model": "flan-t5-small"}, "generationOffset", 20),
                ({"model": "flan-t5-small"}, "eosTokens", [32100]),
                ({"logits": True}, "maxTokens", 8000),
                ({"n": 128}, "maxTokens", 8000),
            ]
        ),
        ("chat", {"messages": HI, "model": "distilgpt2"}, "messages"),
        ("chat", {"messages": []}, "messages"),
        ("chat", {"messages": [{"role": "USER"}]}, "messages"),
        ("chat", {"messages": [{"role": "user", "content": "a"}]}, "messages"),
        ("chat", {"messages": [{"role": "USER", "content": "a", "name": "\ud83c"}]}, "messages"),
        ("tokenCount", {}, "prompts"),
        ("tokenCount", {"prompts": []}, "prompts"),
        ("tokenCount", {"prompts": ["a"], "messages": HI}, "prompts"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_bad_input_gets_its_code_and_field(server, field, input, at_fault):
    for send in (server.query, lambda *arguments: list(server.subscribe(*arguments))):
        with pytest.raises(ErrorResponse) as refusal:
            send(field, input, "__typename")
        assert refusal.value.extensions == {"code": "BAD_USER_INPUT", "field": at_fault}
        assert "_" not in refusal.value.message.replace("BAD_", "")


@pytest.mark.parametrize(
    ("query", "extensions"),
    [
        ("{ detokenize(tokenIds: [49152]) }", {"code": "BAD_USER_INPUT", "field": "tokenIds"}),
        (
            '{ detokenize(model: "no", tokenIds: []) }',
            {"code": "MODEL_NOT_FOUND", "field": "model"},
        ),
        (
            f'{{ detokenize(model: "{SMOL}@2", tokenIds: []) }}',
            {"code": "MODEL_NOT_FOUND", "field": "model"},
        ),
        (
            "{ completion(input: {tokens: [1, 2], maxTokens: 8191}) { model } }",
            {"code": "CONTEXT_LENGTH_EXCEEDED", "field": "maxTokens"}
            | {"promptTokens": 2, "contextLength": 8192},
        ),
        ('{ completion(input: {prompt: "a", seed: ["x"]}) { model } }', {"code": "BAD_USER_INPUT"}),
        ("{ nothing }", {"code": "BAD_USER_INPUT"}),
        ("{ health {", {"code": "BAD_USER_INPUT"}),
        ("{ a " * 3000 + "}" * 3000, {"code": "BAD_USER_INPUT"}),
        ("{" + " ".join(f"a{n}: __typename" for n in range(16)) + "}", {"code": "BAD_USER_INPUT"}),
        ("subscription { chat(input: {messages: []}) { delta } }", {"code": "BAD_USER_INPUT"}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_every_error_has_its_code(server, query, extensions):
    with pytest.raises(ErrorResponse) as refusal:
        server.ask(query)
    assert refusal.value.extensions == extensions


def test_bad_operations_disturb_no_other_on_their_socket(server):
    good = {"messages": HI, "temperature": 0}
    payloads = [
        operation("subscription", "chat", good, "text"),
        operation("subscription", "completion", {"tokens": [10**6]}, "text"),
        {"query": "subscription {", "operationName": "Named"},
    ]
    last = {}
    with server.socket() as connection:
        for id, payload in enumerate(payloads):
            connection.send(json.dumps({"type": "subscribe", "id": str(id), "payload": payload}))
        while (message := json.loads(connection.recv(60))) != {"id": "0", "type": "complete"}:
            if "payload" in message:
                last[message["id"]] = message["payload"]
    assert last["0"]["data"]["chat"]["text"] == "Hello! How can I help you today?"
    assert "BAD_USER_INPUT" in str(last["1"])
    assert "Syntax Error" in str(last["2"])


@pytest.mark.parametrize("how", ["close", "unsubscribe", "abort a POST"])
def test_a_client_that_leaves_frees_its_place(server, how):
    with server.socket() as connection, socket.create_connection(("127.0.0.1", server.port)) as raw:
        if how == "abort a POST":
            body = json.dumps(operation("query", "completion", ENDLESS, "model"))
            head = (
                f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
            )
            raw.sendall(f"POST /graphql HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        else:
            payload = operation("subscription", "completion", ENDLESS, "delta")
            connection.send(json.dumps({"type": "subscribe", "id": "1", "payload": payload}))
        wait_until(lambda: server.load() == (1, 0))
        if how == "unsubscribe":
            connection.send(json.dumps({"type": "complete", "id": "1"}))
        else:
            (connection if how == "close" else raw).close()
        # Far less than the answer would take, and than a worker's own ten seconds of patience.
        wait_until(lambda: server.load() == (0, 0), seconds=5)


def test_a_full_queue_refuses_and_those_in_it_hear_that_they_wait(server):
    def first_chunk(stream):
        return next(chunk for chunk in stream if chunk["tokens"])

    running = [server.subscribe("completion", ENDLESS) for _ in range(16)]
    waiting = [server.subscribe("completion", ENDLESS) for _ in range(4)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(first_chunk, running))
    assert {next(stream)["status"] for stream in waiting} == {"QUEUED"}
    assert server.load() == (16, 4)
    with pytest.raises(ErrorResponse) as refusal:
        server.query("completion", ENDLESS)
    assert refusal.value.extensions == {"code": "OVERLOADED", "retryAfterSeconds": 1}
    assert server.query("tokenCount", {"prompts": ["a"]}, "totalTokens") == {"totalTokens": 1}
    running[0].close()
    assert first_chunk(waiting[0])["status"] == "RUNNING"
    for stream in running + waiting:
        stream.close()
    wait_until(lambda: server.load() == (0, 0))
