import json
import os

import psutil
import pytest

from tests.rigs.faults import faulty_archive, sixteen_operations, undisturbed
from tests.rigs.hub import running_hub
from tests.rigs.models import folder_of, save_tiny_model
from tests.rigs.server import alive, run, serve
from torchberry.cli.ports import free_ports


@pytest.fixture
def refused(tmp_path):
    """Runs a `serve` that must fail, and returns its one line."""

    def refused(*arguments, **environment):
        state = tmp_path / "state"
        result = run("serve", "--port", 0, "--state-dir", state, *arguments, **environment)
        assert result.returncode == 1
        assert len(result.stderr.splitlines()) == 1, result.stderr
        everything = psutil.process_iter(["cwd"])
        assert not alive(p for p in everything if str(state) in (p.info["cwd"] or ""))
        return result.stderr

    return refused


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """FAULT_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct puts a real model through the faults."""
    if real := os.environ.get("FAULT_MODEL"):
        return folder_of(real)
    folder = tmp_path_factory.mktemp("models") / "tiny"
    save_tiny_model(folder, max_position_embeddings=2048)
    return folder


@pytest.fixture(scope="session")
def archive(model_folder, tmp_path_factory):
    return faulty_archive(model_folder, tmp_path_factory.mktemp("archive"))


@pytest.fixture(scope="session")
def switches(tmp_path_factory):
    return tmp_path_factory.mktemp("switches")


@pytest.fixture(scope="session")
def faulty(archive, switches, tmp_path_factory):
    """A server whose workers fail on cue. Its TorchServe's keys expire every six seconds."""
    [port] = free_ports(1)
    environment = {"FAULT_SWITCHES": str(switches), "TS_TOKEN_EXPIRATION_TIME_MIN": "0.1"}
    folder = tmp_path_factory.mktemp("faulty")
    with serve(folder, archive, "--inference-port", port, **environment) as server:
        server.table = {
            "inference": f"127.0.0.1:{port}",
            "management": server.management_url,
            "key_file": str(server.state / "key_file.json"),
        }
        yield server


@pytest.fixture(scope="session")
def sixteen(model_folder):
    return sixteen_operations(json.loads((model_folder / "config.json").read_text())["hidden_size"])


@pytest.fixture(scope="session")
def right(faulty, sixteen):
    return undisturbed(faulty, sixteen)


@pytest.fixture
def hub(tmp_path):
    with running_hub(tmp_path / "home") as running:
        yield running
