import json
import shutil
import socket
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.rigs.server import run
from torchberry.cli.models.sources import Source
from torchberry.cli.ports import free_ports
from torchberry.cli.serve.command import _grpc_port


@pytest.mark.parametrize("flag", ["--port", "--management-port"])
def test_a_busy_port(refused, tiny_folder, flag):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"Port {port} is in use. Choose another with {flag}" in refused(
            tiny_folder, flag, port
        )


def test_too_little_memory_for_the_cache(refused, tiny_folder):
    assert "GB of memory" in refused(tiny_folder, TORCHBERRY_KV_TOKENS=str(10**12))


def test_a_folder_that_is_not_a_model(refused, tiny_folder, tmp_path):
    broken = shutil.copytree(tiny_folder, tmp_path / "broken")
    config = json.loads((broken / "config.json").read_text())
    (broken / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4}))
    assert "its weights lack model.layers.3" in refused(broken)
    (broken / "model.safetensors.index.json").unlink()
    assert "only safetensors are loaded" in refused(broken)


def test_a_model_that_cannot_generate_text(refused):
    line = refused("google-bert/bert-base-uncased")
    assert "bert-base-uncased: it is a BertForMaskedLM, which cannot generate text" in line


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        (["--host", "0.0.0.0"], "or else --no-authentication"),
        (["--allow-origin", "*"], "--allow-origin takes"),
        (["--backends", "backends.toml", "--threads", "1"], "no TorchServe is started"),
        (["--backends", "backends.toml", "--name", "a"], "no TorchServe is started"),
        (["--backend-host", "0.0.0.0"], "add --backend-plaintext"),
        (["--revision", "main"], "--revision is for models on Hugging Face"),
        (["--name", "a", "--name", "b"], "more often than there are models"),
        (["--name", "a/b"], "--name takes"),
        (["--kernel", "neon"], "It has: "),
    ],
)
def test_unsafe_or_useless_settings(refused, tiny_folder, flags, told):
    assert told in refused(tiny_folder, *flags)


@pytest.mark.parametrize(
    ("host", "asked", "opened"), [("0.0.0.0", None, None), ("::", 0, 0), ("127.0.0.1", None, 0)]
)
def test_beyond_loopback_grpc_opens_only_when_asked(host, asked, opened):
    assert _grpc_port(SimpleNamespace(host=host, port=0, grpc_port=asked)) == opened


def test_the_version_is_the_packages():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run("--version").stdout == f"torchberry {project['version']}\n"


def test_a_state_folder_in_use(refused, server, tiny_folder):
    assert "Another torchberry" in refused(tiny_folder, "--state-dir", server.state)
    assert server.ask("{ health { ready } }")["ready"]


@pytest.mark.parametrize(
    ("given", "name"),
    [("org/Model-1.5B", "Model-1.5B"), ("/models/a..b/", "a-b"), ("a/模型", "model")],
)
def test_a_model_is_named_for_its_last_part(given, name):
    assert Source(given).name == name


def test_chat_holds_a_conversation(server):
    turns = ["Hi", "Name a fruit."]
    result = run("chat", "--port", server.port, "--temperature", 0, input="\r\n".join(turns))
    first, second = result.stdout.removesuffix("\n").split("\n", 1)
    history = [("USER", turns[0]), ("ASSISTANT", first), ("USER", turns[1])]
    messages = [{"role": role, "content": content} for role, content in history]
    assert first == "Hello! How can I help you today?"
    assert (
        second
        == server.query("chat", {"messages": messages, "temperature": 0})["choices"][0]["text"]
    )


def test_chat_says_what_is_wrong(server):
    nobody = run("chat", "--port", free_ports(1)[0], input="Hi")
    assert (nobody.returncode, "No server answers" in nobody.stderr) == (1, True)
    unknown = run("chat", "--port", server.port, "--model", "other", input="Hi")
    assert (unknown.returncode, "is not served" in unknown.stderr) == (1, True)
