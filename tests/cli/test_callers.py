"""Callers, as every API of a real server sees them, and what the operator sees of them."""

import contextlib
import json
import logging
import re
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from websockets.exceptions import ConnectionClosed

from tests.rigs.faults import QUEUED, RUNNING, caught_midway, holding, seeded
from tests.rigs.server import ErrorResponse, operation, run, serve_backends, wait_until
from tests.rigs.tokens import SECRET, running_issuer, token
from torchberry.api.stubs import orca_pb2
from torchberry.cli.serve import logs
from torchberry.compat.grpc_server import SERVICES

KEY = "the-key-of-a-server"
MAX_GENERATIONS = RUNNING + 3
GRAPHQL = [
    operation("query", "completion", seeded(1, 2), "model"),
    operation("mutation", "completion", seeded(1, 2), "model"),
    operation("query", "tokenCount", {"prompts": ["a"]}, "totalTokens"),
    {"query": "{ models { name } health { running } }"},
]
STREAM = operation("subscription", "completion", seeded(1, 2), "delta")
HTTP = {
    "/v1/completions": {"prompt": "a", "max_tokens": 2},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    "/v1/tokenize": {"prompt": "a"},
    "/v1/detokenize": {"tokens": [1]},
}


@pytest.fixture(scope="module")
def issuer():
    with running_issuer() as running:
        running.add_key("first")
        yield running


@pytest.fixture(scope="module")
def gateway(faulty, issuer, tmp_path_factory):
    flags = f"--jwks-url {issuer.url} --tokens-per-minute 5000 --max-generations {MAX_GENERATIONS}"
    secrets = {"TORCHBERRY_API_KEY": f"{KEY} another", "TORCHBERRY_JWT_SECRET": SECRET}
    folder = tmp_path_factory.mktemp("callers")
    with serve_backends(folder, [faulty.table], *flags.split(), **secrets) as server:
        yield server


@pytest.fixture
def ann(gateway):
    return gateway.called_with(token(f"ann {uuid.uuid4()}"))


@pytest.fixture
def bob(gateway, issuer):
    return gateway.called_with(issuer.token("first", f"bob {uuid.uuid4()}"))


def code_of(action):
    try:
        action()
    except ErrorResponse as refusal:
        return refusal.extensions["code"]
    except ConnectionClosed as closed:
        return closed.rcvd.reason.partition(":")[0]
    except grpc.RpcError as problem:
        return problem.code().name
    return "OK"


def over_grpc(caller, method, request=b""):
    address = re.search(r"gRPC: (\S+)", caller.output.read_text())[1]
    metadata = [(name.lower(), value) for name, value in caller.credentials.items()]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        return list(channel.unary_stream(method)(request, metadata=metadata, timeout=60))


def at_every_api(caller):
    """Whether each lets the caller in."""
    base, headers = caller.url.removesuffix("/graphql"), caller.credentials
    codes = [code_of(lambda body=body: caller.post(body)) for body in GRAPHQL]
    codes.append(code_of(lambda: list(caller.subscribe("completion", seeded(1, 2)))))
    for service in SERVICES:
        for method in service.methods:
            path = f"/{service.full_name}/{method.name}"
            codes.append(code_of(lambda path=path: over_grpc(caller, path)))
    responses = [caller.http.post(base + path, json=HTTP[path], headers=headers) for path in HTTP]
    responses.append(caller.get("/v1/models"))
    responses.append(caller.get("/graphql?query={__typename}"))
    for accept in ("text/event-stream", 'multipart/mixed;subscriptionSpec="1.0"'):
        accepting = headers | {"Accept": accept}
        responses.append(caller.http.post(caller.url, json=STREAM, headers=accepting))
    assert set(codes) <= {"OK", "INVALID_ARGUMENT", "UNAUTHENTICATED"}
    return {code != "UNAUTHENTICATED" for code in codes} | {
        response.is_success and "UNAUTHENTICATED" not in response.text for response in responses
    }


def test_keys_and_both_kinds_of_token_open_every_api(gateway, ann, bob):
    for caller in (gateway.called_with(KEY), ann, bob):
        assert at_every_api(caller) == {True}


@pytest.mark.parametrize("fault", ["missing", "wrong", "forged", "expired", "unsigned"])
def test_a_bad_token_opens_none(gateway, fault):
    bad = {
        "wrong": KEY + "x",
        "forged": token(key="t" * 64),
        "expired": token(life=-1),
        "unsigned": token(key=None, algorithm="none"),
    }
    assert at_every_api(gateway.called_with(bad[fault]) if fault in bad else gateway) == {False}


def test_a_token_that_expires_on_an_open_socket_starts_nothing_more(gateway):
    def next_kind(socket):
        message = {"type": "subscribe", "id": str(uuid.uuid4()), "payload": GRAPHQL[-1]}
        socket.send(json.dumps(message))
        while (reply := json.loads(socket.recv(60)))["type"] == "next":
            pass
        return reply

    with gateway.called_with(token(life=4)).socket() as socket:
        wait_until(lambda: "The token has expired" in str(next_kind(socket)))


def test_one_caller_can_neither_read_nor_cancel_anothers_generation(switches, ann, bob):
    key = str(uuid.uuid4())
    with caught_midway(ann, switches, [("completion", seeded(1) | {"key": key})]) as streams:
        assert bob.ask(f'{{ generation(key: "{key}") {{ status }} }}') is None
        assert bob.ask(f'mutation {{ cancelGeneration(key: "{key}") {{ status }} }}') is None
        with bob.socket() as socket:
            attach = {"query": f'subscription {{ generation(key: "{key}") {{ delta }} }}'}
            socket.send(json.dumps({"type": "subscribe", "id": "1", "payload": attach}))
            assert "GENERATION_NOT_FOUND" in socket.recv(60)
        assert ann.ask(f'{{ generation(key: "{key}") {{ status }} }}') == {"status": "RUNNING"}
    assert streams.results()[0][0][2] == "LENGTH"


def test_soft_prompts_and_cached_prefixes_are_their_callers(sixteen, ann, bob):
    def cached(caller):
        story = seeded(1, 1) | {"prompt": "A secret that is longer than a page. " * 8}
        return caller.query("completion", story)["usage"]["cachedTokens"]

    assert cached(ann) == 0 < cached(ann)
    assert cached(bob) == 0
    [id] = ann.query(*sixteen[11], "softPromptIds")["softPromptIds"]
    by_id = seeded(1, 1) | {"softPrompts": [{"start": 1, "end": 2, "softPromptId": id}]}
    codes = [code_of(lambda each=each: each.query("completion", by_id)) for each in (ann, bob)]
    assert codes == ["OK", "SOFT_PROMPT_NOT_FOUND"]


def test_a_caller_over_its_tokens_is_limited_at_each_door_while_another_is_served(ann, bob):
    ann.query("completion", seeded(1, 49) | {"n": 100}, "model")
    with pytest.raises(ErrorResponse) as refusal:
        ann.query("completion", seeded(1, 2000))
    assert refusal.value.extensions["code"] == "RATE_LIMITED"
    assert 0 < refusal.value.extensions["retryAfterSeconds"] <= 61
    path, body = "/v1/completions", {"prompt": "a", "max_tokens": 2000}
    response = ann.http.post(ann.url.replace("/graphql", path), json=body, headers=ann.credentials)
    assert (response.status_code, int(response.headers["retry-after"]) > 0) == (429, True)
    request = orca_pb2.V1CompletionsRequest(**body).SerializeToString()
    generate = "/orca.TextGenerationService/Generate"
    codes = [code_of(lambda each=each: over_grpc(each, generate, request)) for each in (ann, bob)]
    assert codes == ["RESOURCE_EXHAUSTED", "OK"]


def start(socket, count, length=64):
    for id in range(count):
        payload = operation("subscription", "completion", seeded(id, length), "tokens { tokenId }")
        socket.send(json.dumps({"type": "subscribe", "id": str(id), "payload": payload}))


def test_a_newcomer_takes_a_place_from_a_caller_who_has_them_all(switches, ann, bob):
    with holding(switches), ann.socket() as crowd, bob.socket() as newcomer:
        start(crowd, MAX_GENERATIONS)
        wait_until(lambda: ann.load() == (RUNNING, 3))
        assert code_of(lambda: ann.query("completion", seeded(1))) == "RATE_LIMITED"
        start(newcomer, 1)
        wait_until(lambda: "tokenId" in newcomer.recv(60))
        wait_until(lambda: ann.load() == (RUNNING, 4))
    wait_until(lambda: ann.load() == (0, 0))


def test_of_ten_times_the_queue_the_excess_is_refused_at_once_and_the_rest_finish(faulty, switches):
    def outcome(seed):
        return code_of(lambda: faulty.query("completion", seeded(seed, 24), "model"))

    count, room = RUNNING + 10 * QUEUED, RUNNING + QUEUED
    with ThreadPoolExecutor(count) as pool, holding(switches):
        futures = [pool.submit(outcome, seed) for seed in range(count)]
        wait_until(lambda: sum(future.done() for future in futures) == count - room)
        assert (faulty.metric("queued"), faulty.metric("kv_used_tokens") > 0) == (QUEUED, True)
    outcomes = sorted(future.result() for future in futures)
    assert outcomes == ["OK"] * room + ["OVERLOADED"] * (count - room)
    wait_until(lambda: faulty.metric("running") == faulty.metric("kv_used_tokens") == 0)


def test_metrics_and_the_log_agree_with_what_a_client_was_told_and_hold_no_text(gateway, ann):
    operator, secret = gateway.called_with(KEY), "Xylophones are my secret, and nobody's else. " * 4
    assert [each.get("/metrics").status_code for each in (gateway, ann, operator)] == [
        401,
        403,
        200,
    ]
    assert gateway.health_status() == 200
    names = "prompt_tokens_total", "cached_tokens_total", "completion_tokens_total", "errors_total"
    names += "time_to_first_token_seconds_count", "time_between_tokens_seconds_count"
    before, lines = [operator.metric(name) for name in names], len(gateway.requests())

    request = seeded(1, 1500) | {"prompt": secret}
    usages = [ann.query("completion", request)["usage"] for _ in range(2)]
    with contextlib.suppress(ErrorResponse):
        ann.query("completion", {"prompt": secret, "model": secret})
    fields = "promptTokens", "cachedTokens", "completionTokens"
    totals = [sum(usage[field] for usage in usages) for field in fields]
    gains = [operator.metric(name) - old for name, old in zip(names, before, strict=True)]
    assert gains == [*totals, 1, 2, 2]
    logged = [(line["outcome"], line.get("cached_tokens")) for line in gateway.requests()[lines:]]
    assert logged == [("OK", 0), ("OK", usages[1]["cachedTokens"]), ("MODEL_NOT_FOUND", None)]
    told = gateway.logs() + operator.get("/metrics").text
    assert not any(text in told for text in ("Xylophones", KEY, SECRET, "Bearer"))


def test_what_a_door_turns_away_is_counted_and_logged_too(gateway, ann):
    operator, lines = gateway.called_with(KEY), len(gateway.requests())
    before = operator.metric("errors_total", code="BAD_USER_INPUT")
    assert code_of(lambda: ann.ask("{ xylophone }")) == "BAD_USER_INPUT"
    url = ann.url.replace("graphql", "v1/completions")
    assert ann.http.post(url, content="xylophone", headers=ann.credentials).status_code == 400
    assert operator.metric("errors_total", code="BAD_USER_INPUT") == before + 2
    assert [line["kind"] for line in gateway.requests()[lines:]] == ["refused"] * 2
    assert "xylophone" not in gateway.logs()


def test_chat_takes_a_key(gateway):
    chat = "chat", "--port", gateway.port, "--max-tokens", 2
    assert "wants one of its API keys" in run(*chat, input="Hi").stderr
    assert run(*chat, "--api-key", KEY, input="Hi").returncode == 0


def test_the_request_log_rotates(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "LOG_BYTES", 1000)
    for log in (logging.getLogger("torchberry"), logs.REQUEST_LOG):
        for name in ("handlers", "propagate", "level"):
            monkeypatch.setattr(log, name, getattr(log, name))
    logs.open_logs(tmp_path, requests_to_stdout=False)
    for _ in range(100):
        logs.REQUEST_LOG.info("x" * 99)
    sizes = [file.stat().st_size for file in tmp_path.glob("requests.log*")]
    assert len(sizes) == 4 and max(sizes) <= 1000
