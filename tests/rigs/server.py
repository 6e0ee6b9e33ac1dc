"""The real `torchberry serve`, and clients that reach it as any other would."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import httpx
import psutil
from websockets.sync.client import connect

COMMAND = [sys.executable, "-m", "torchberry"]
USAGE = "usage { promptTokens cachedTokens completionTokens totalTokens }"
TOKENS = "tokens { tokenId text bytes logprob }"
WHOLE = f"model status {USAGE} choices {{ index text finishReason seed score {TOKENS} }}"
CHUNK = f"index offset delta text finishReason status {USAGE} {TOKENS}"


def operation(kind, field, input, selection):
    name = field[0].upper() + field[1:]
    query = f"{kind} ($input: {name}Input!) {{ {field}(input: $input) {{ {selection} }} }}"
    return {"query": query, "variables": {"input": input}}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def alive(processes):
    def runs(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]


class Refusal(Exception):
    def __init__(self, errors):
        super().__init__(errors)
        self.message, self.extensions = errors[0]["message"], errors[0]["extensions"]


def data_of(result):
    if result.get("errors"):
        raise Refusal(result["errors"])
    return next(iter(result["data"].values()))


class Server:
    def __init__(self, process, output, state):
        self.process, self.output, self.state = process, output, state
        wait_until(lambda: "Ready: " in output.read_text() or process.poll() is not None, 600)
        assert process.poll() is None, output.read_text()
        self.url = re.search(r"Ready: (\S+)", output.read_text())[1]
        self.port = httpx.URL(self.url).port
        self.http = httpx.Client(timeout=300, trust_env=False)

    def ask(self, query, **variables):
        return self.post({"query": query, "variables": variables})

    def post(self, body):
        headers = {"Content-Type": "application/json"}
        return data_of(self.http.post(self.url, content=json.dumps(body), headers=headers).json())

    def query(self, field, input, selection=WHOLE):
        return self.post(operation("query", field, input, selection))

    def subscribe(self, field, input, selection=CHUNK):
        with self.socket() as socket:
            payload = operation("subscription", field, input, selection)
            socket.send(json.dumps({"type": "subscribe", "id": "1", "payload": payload}))
            while (message := json.loads(socket.recv(300)))["type"] != "complete":
                if message["type"] == "error":
                    raise Refusal(message["payload"])
                yield data_of(message["payload"])

    @contextlib.contextmanager
    def socket(self, **options):
        url = self.url.replace("http", "ws", 1)
        options = {"proxy": None, "max_size": None, "max_queue": None, **options}
        with connect(url, subprotocols=["graphql-transport-ws"], **options) as socket:
            socket.send(json.dumps({"type": "connection_init"}))
            assert json.loads(socket.recv(60))["type"] == "connection_ack"
            yield socket

    def load(self):
        health = self.ask("{ health { running queued } }")
        return health["running"], health["queued"]

    def keys(self):
        return json.loads(wait_until((self.state / "key_file.json").read_text))

    def manage(self, method, path, **query):
        url = re.search(r"Management API: (\S+),", self.output.read_text())[1] + path
        headers = {"Authorization": f"Bearer {self.keys()['management']['key']}"}
        return self.http.request(method, url, params=query, headers=headers)

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def workers(self):
        return [p for p in alive(self.processes()) if "model_service_worker" in str(p.cmdline())]

    def logs(self):
        return "".join(file.read_text() for file in [self.output, *self.state.glob("logs/*")])


@contextlib.contextmanager
def serve(folder, *arguments, **environment):
    output, state = folder / "output.txt", folder / "state"
    command = [*COMMAND, "serve", *map(str, arguments), "--port", "0", "--state-dir", str(state)]
    with (
        output.open("w") as file,
        subprocess.Popen(
            command, cwd=folder, stdout=file, stderr=file, env=os.environ | environment
        ) as process,
    ):
        try:
            yield Server(process, output, state)
        finally:
            process.send_signal(signal.SIGINT)  # SIGTERM would wait for streams left open
