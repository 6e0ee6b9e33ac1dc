"""The real JavaScript clients, before the real server."""

import json
from pathlib import Path

import pytest

from tests.rigs.models import SMOL, tokenizer_of
from tests.rigs.web import install_packages, run

CLIENTS = Path(__file__).parent / "clients"


@pytest.fixture(scope="module", autouse=True)
def packages():
    install_packages(CLIENTS)


def test_each_client_streams_counts_and_reads_a_code_on_each_of_its_transports(server):
    tokenizer, text = tokenizer_of(SMOL), 'Çà et là 🍓🍓 say "data:"\r\n\r\n--graphql\n' * 2
    messages = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    input = {
        "messages": [{"role": "USER", "content": "Hi"}],
        "forcedOutputTokens": tokenizer.encode(text),
    }
    report = json.loads(run(CLIENTS, "node", "stream.mjs", server.url, json.dumps(input)))
    assert len(report) == 6
    for name, seen in report.items():
        assert seen.pop("chunks") > 1, name
        assert seen == {
            "text": text,
            "finishReason": "LENGTH",
            "code": "CONTEXT_LENGTH_EXCEEDED",
            "promptTokens": len(tokenizer.encode(prompt)),
        }, name


def test_the_graphql_http_audit_passes_whole(server):
    outcomes = json.loads(run(CLIENTS, "node", "audit.mjs", server.url))
    assert [each for each in outcomes if each["status"] != "ok"] == []
    assert len(outcomes) == 61
