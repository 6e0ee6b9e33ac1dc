import contextlib
import json
import socket

import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.rigs.server import ErrorResponse, operation

HEALTH = {"query": "{ health { ready } }"}
JSON = {"Content-Type": "application/json"}


def test_every_port_is_on_loopback(server):
    connections = [each for process in server.processes() for each in process.net_connections()]
    listening = [each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN]
    assert len(listening) == 7
    assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}


@pytest.mark.parametrize("origin", ["https://evil.example", "null", "http://localhost:5174"])
def test_other_origins_are_refused(server, origin):
    assert server.http.post(server.url, json=HEALTH, headers={"Origin": origin}).status_code == 403
    with pytest.raises(InvalidStatus, match="403"), server.socket(origin=origin):
        pass


def test_the_own_origin_and_an_allowed_one_get_in(server):
    for origin in (f"http://127.0.0.1:{server.port}", "http://localhost:5173"):
        response = server.http.post(server.url, json=HEALTH, headers={"Origin": origin})
        assert response.json() == {"data": {"health": {"ready": True}}}
        with server.socket(origin=origin):
            pass
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "content-type",
    }
    preflight = server.http.options(server.url, headers={"Origin": origin, **asking})
    assert preflight.headers["access-control-allow-origin"] == origin


@pytest.mark.parametrize("host", ["evil.example", "localhost.evil.example:80", "[bad"])
def test_a_foreign_host_header_is_refused(server, host):
    assert server.http.post(server.url, json=HEALTH, headers={"Host": host}).status_code == 400


def test_a_rebound_name_cannot_open_a_websocket(server):
    with (
        socket.create_connection(("127.0.0.1", server.port)) as own,
        pytest.raises(InvalidStatus, match="403"),
    ):
        connect("ws://evil.example/graphql", sock=own, origin="http://evil.example")


@pytest.mark.parametrize("accept", ["*/*", "text/event-stream", "multipart/mixed"])
@pytest.mark.parametrize("kind", ["query", "subscription"])
def test_nothing_is_generated_by_get(server, kind, accept):
    query = kind + ' { completion(input: {prompt: "a", maxTokens: 1}) { __typename } }'
    result = server.http.get(server.url, params={"query": query}, headers={"Accept": accept}).json()
    assert not result.get("data")
    assert result["errors"][0]["extensions"]["code"] == "BAD_USER_INPUT"


def test_other_queries_work_by_get(server):
    assert server.http.get(server.url, params=HEALTH).json()["data"]["health"]["ready"]


@pytest.mark.parametrize("kind", ["text/plain", "application/x-www-form-urlencoded"])
def test_a_post_that_a_form_could_send_is_refused(server, kind):
    response = server.http.post(
        server.url, content=json.dumps(HEALTH), headers={"Content-Type": kind}
    )
    assert response.status_code == 400


@pytest.mark.parametrize(
    ("body", "status"),
    [
        *((body, 400) for body in (b"", b"null", b"1", b'"x"', b"[]", b"{}", b"\xff\xfe{")),
        (b"[" * 5000, 400),
        (b'{"query": ' + b"1" * 5000 + b"}", 400),
        (b'{"query": "{ __typename }", "operationName": []}', 400),
        (b" " * (5 << 20), 413),
        (b'{"query": "{a}", "variables": {"a": [' + b"0," * 400_000 + b"0]}}", 413),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_malformed_body_gets_a_coded_refusal(server, body, status):
    response = server.http.post(server.url, content=body, headers=JSON)
    assert response.status_code == status
    assert response.json()["errors"][0]["extensions"]["code"] == "BAD_USER_INPUT"


@pytest.mark.parametrize(
    "message",
    ["null", "[]", "[" * 5000, '{"type": "subscribe", "id": "1", "payload": null}', b"\0"],
    ids=lambda value: ascii(value)[:30],
)
def test_a_malformed_message_closes_its_socket_with_4400(server, message):
    with server.socket() as connection, pytest.raises(ConnectionClosed) as closed:
        connection.send(message)
        connection.recv(60)
    assert closed.value.rcvd.code == 4400


def test_no_prompt_reaches_a_log(server):
    secret = "xyzzy-plugh"
    inline = f'{{ completion(input: {{prompt: "{secret}", maxTokens: 1}}) {{ model }} }}'
    for body in [
        {"query": inline},
        {"query": inline[:-3]},
        {"query": inline.replace("model", "nothing")},
        operation("query", "completion", {"prompt": secret, "topK": secret}, "model"),
        operation("query", "completion", {"prompt": secret * 9000}, "model"),
    ]:
        with contextlib.suppress(ErrorResponse):
            server.post(body)
        with server.socket() as connection:
            connection.send(json.dumps({"type": "subscribe", "id": "1", "payload": body}))
            connection.recv(60)
    server.http.get(server.url, params={"query": inline})
    assert "Ready: " in server.logs()
    assert secret not in server.logs()
    assert "Traceback" not in server.logs()


def test_torchserve_needs_its_keys_and_loads_no_archive_from_a_url(server):
    models = server.manage("GET", "/models")
    assert models.status_code == 200
    assert "Token Authorization failed" in server.http.get(models.url).text
    refused = server.manage("POST", "/models", url=f"http://127.0.0.1:{server.port}/model.mar")
    assert "does not match any allowed URL" in refused.text
