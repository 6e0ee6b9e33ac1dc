"""Clients that offer `Upgrade: h2c` are answered over HTTP/1.1, on every route."""

import json
from pathlib import Path

import pytest

from tests.rigs.web import program, run

SHORT = {"max_tokens": 2}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], **SHORT}
ROUTES = [
    *((path, None) for path in ("/", "/health", "/metrics", "/v1/models", "/v1/models/distilgpt2")),
    ("/graphql?query=%7B__typename%7D", None),
    ("/graphql", {"query": '{ completion(input: {prompt: "Hi", maxTokens: 2}) { status } }'}),
    ("/v1/completions", {"prompt": "Hi", **SHORT}),
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", CHAT | {"stream": True}),
    ("/v1/tokenize", {"prompt": "Hi " * 30_000}),
    ("/v1/detokenize", {"tokens": [5]}),
]


@pytest.fixture
def requests(server):
    base = server.url.removesuffix("/graphql")
    return [(base + path, json.dumps(body) if body else "") for path, body in ROUTES]


def test_curl_with_http2(requests, tmp_path):
    options = "--http2", "--noproxy", "*", "-o", "body", "-w", "%{http_code} %{http_version}"
    for url, body in requests:
        assert (
            run(tmp_path, "curl", *options, *(["--json", body] if body else []), url) == "200 1.1"
        )


def test_javas_default_client(requests):
    program("javac")  # a bare runtime cannot run a source file
    arguments = [part for request in requests for part in request]
    statuses = run(Path(__file__).parent, "java", "Fetch.java", *arguments)
    assert statuses.split() == ["200"] * len(ROUTES)
