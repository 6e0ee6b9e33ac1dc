"""The real JavaScript clients, before the real server."""

import json
import re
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


@pytest.mark.parametrize("client", ["graphql-ws", "Apollo Client", "urql"])
def test_the_frontend_guides_set_up_runs_as_printed(server, client):
    guide = (CLIENTS.parents[2] / "docs/frontend.md").read_text()
    shared, own = (
        re.search(f"# {title}\n.*?```js\n(.*?)```", guide, re.DOTALL)[1]
        for title in ("Set-up", client)
    )
    page = """globalThis.WebSocket = (await import("ws")).default;
        const getToken = () => "", show = (text, end) => end && (console.log(text), process.exit());
    """
    script = (page + shared + own).replace(":8000", f":{server.port}")
    printed = run(CLIENTS, "node", "--input-type=module", "--eval", script)
    assert printed == "Hello! How can I help you today?\n"
