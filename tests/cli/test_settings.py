import re
from pathlib import Path

import pytest
import typer
import yaml

from torchberry.cli.main import app
from torchberry.cli.serve.access import checked_credentials, store_url
from torchberry.cli.serve.backends_file import read_backends
from torchberry.cli.terminal import CommandError
from torchberry.gateway.auth import Credentials
from torchberry.gateway.health import HealthReport
from torchberry.gateway.metrics import Metrics

DOCS = Path(__file__).parents[2] / "docs"
TABLE = """[[backend]]
inference = "127.0.0.1:7070"
management = "http://127.0.0.1:8081"
key_file = "keys/a.json"
"""
REMOTE = TABLE.replace("127.0.0.1", "gpu.example")


@pytest.mark.parametrize(
    ("credentials", "open_to_all", "told"),
    [
        (Credentials(), False, "Anyone who reaches"),
        (Credentials([""]), False, "cannot be empty"),
        (Credentials(jwt_secret=""), False, "32 bytes"),
        (Credentials(jwt_secret="-----BEGIN PUBLIC KEY-----" * 2), False, "use --jwks-url"),
        (Credentials(jwks_url="http://issuer.example/keys"), False, "https://"),
        (Credentials(["key"], jwt_audience="llm"), False, "need --jwt-secret"),
        (Credentials(["key"]), True, "cannot go with"),
        (Credentials(["key"], metrics_key="key\n"), False, "no --api-key"),
        (Credentials(metrics_key="key"), True, "--metrics-key needs"),
    ],
)
def test_a_mistake_in_the_credentials_is_refused(credentials, open_to_all, told):
    with pytest.raises(CommandError, match=told):
        checked_credentials(credentials, "0.0.0.0", open_to_all)


def test_beyond_loopback_it_takes_credentials_or_the_word():
    assert checked_credentials(Credentials(["key\n"]), "::", False).api_keys == ["key"]
    assert not checked_credentials(Credentials(), "0.0.0.0", True).required


def backends(folder, text, encoding="utf-8"):
    (folder / "backends.toml").write_bytes(text.encode(encoding))
    return [remote.address for remote in read_backends(folder / "backends.toml")]


def test_a_backends_file_as_windows_saves_it_with_paths_beside_it(tmp_path):
    [address] = backends(tmp_path, TABLE.replace("\n", "\r\n"), "utf-8-sig")
    assert (address.key_file, address.tls) == (tmp_path / "keys" / "a.json", False)


def test_a_remote_backend_has_tls_unless_that_is_declined(tmp_path):
    assert backends(tmp_path, REMOTE.replace("http", "https"))[0].tls
    assert not backends(tmp_path, REMOTE + "tls = false")[0].tls


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (REMOTE, "in the clear"),
        ("backend = []", "has no"),
        (TABLE * 2, "twice"),
        (TABLE.replace("keys/a.json", ""), "key_file takes"),
        (TABLE + "tsl = true", "unknown field `tsl`"),
        (TABLE + 'ca_file = "backends.toml"', "not a file of PEM certificates"),
        (TABLE.replace('"127.0.0.1:7070', '"http://127.0.0.1:7070'), "HOST:PORT"),
        (TABLE.replace("http://", ""), "an address like"),
        (TABLE.replace('json"', "json"), "line 4"),
    ],
)
def test_a_wrong_backends_file_is_refused_with_its_fault(tmp_path, text, told):
    with pytest.raises(CommandError, match=f"backends.toml.*{told}"):
        backends(tmp_path, text)


@pytest.mark.parametrize(
    ("given", "read"),
    [
        (" redis://store:6379/2\r\n", "redis://store:6379/2"),
        ("Valkeys://me:p%40ss@[::1]", "rediss://me:p%40ss@[::1]"),
        ("unix:///run/valkey.sock", "unix:///run/valkey.sock"),
    ],
)
def test_a_stores_address_is_read_as_people_write_it(given, read):
    assert store_url(given) == read


@pytest.mark.parametrize(
    "rest",
    ["store:6379", "http://store", "redis://", "redis://a:b", "redis://a/b", "redis://a?b=1"],
)
def test_a_malformed_address_is_refused_without_its_password(rest):
    with pytest.raises(CommandError, match="redis://HOST:6379") as refusal:
        store_url(rest.replace("//", "//:hunter2@"))
    assert "hunter2" not in str(refusal.value)


def test_the_manifests_list_a_backend_for_each_model_server_that_may_start():
    folder = DOCS.parent / "deploy" / "kubernetes"
    scalers = yaml.safe_load_all((folder / "autoscaling.yaml").read_text())
    most = {each["metadata"]["name"]: each["spec"].get("maxReplicas") for each in scalers}
    pods = [each.address.key_file.parent.name for each in read_backends(folder / "backends.toml")]
    assert pods == [f"torchberry-models-{n}" for n in range(most["torchberry-models"])]


def test_the_manual_has_every_flag():
    commands = typer.main.get_command(app).commands.values()
    flags = {name for command in commands for each in command.params for name in each.opts}
    documented = set(re.findall(r"--[a-z-]+", (DOCS / "command.md").read_text()))
    assert {flag for flag in flags if flag.startswith("--")} <= documented


def test_deploy_names_only_variables_and_metrics_that_exist():
    files = [file for file in (DOCS.parent / "deploy").rglob("*") if file.is_file()]
    text = "".join(file.read_text() for file in files)
    variables = {each.envvar for each in typer.main.get_command(app).commands["serve"].params}
    assert set(re.findall(r"TORCHBERRY_[A-Z_]+", text)) <= variables
    metrics = set(
        re.findall(r"# TYPE (torchberry_\w+)", Metrics().render(HealthReport({}, [])).decode())
    )
    named = {name.removesuffix("_bucket") for name in re.findall(r"torchberry_[a-z_]+", text)}
    assert named <= metrics
    manual = (DOCS / "operations.md").read_text()
    assert all(f"`{name.removeprefix('torchberry_')}`" in manual for name in metrics)
