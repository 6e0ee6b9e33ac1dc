"""Fetching from a hub: what is refused before the weights, what is kept, and when it is down."""

import re
import zipfile

import pytest

from tests.rigs.faults import seeded
from tests.rigs.models import save_tiny_model, variant
from tests.rigs.server import run, serve
from torchberry.cli.ports import free_ports

TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"


def fetched_weights(hub):
    return [name for name in hub.downloads if name.endswith((".safetensors", ".gguf"))]


def test_an_unknown_or_gated_model_or_revision(refused, hub, tiny_folder):
    hub.publish("a/gated", tiny_folder)
    for arguments, told in [
        (["a/unknown"], "Cannot serve a/unknown: it is not a folder, nor a model"),
        (["https://huggingface.co/a/gated"], "it is gated"),
        (["a/gated", "--revision", "v9"], "it has no revision v9"),
        (["./no/such/folder"], "neither a folder nor"),
        (["./model.Q4_K_M.gguf"], "GGUF"),
        ([tiny_folder / "config.json"], "Give the folder"),
    ]:
        assert told in refused(*arguments, **hub.environment)


@pytest.mark.parametrize(
    ("removed", "added", "told"),
    [
        ("none", "adapter_config.json", "PEFT adapter, but no adapter_model.safetensors"),
        ("*", "adapter_model.safetensors", "PEFT adapter"),
        ("*", "model.Q4_K_M.gguf", "GGUF.*the model that it was made from"),
        ("tokenizer*", "tekken.json", "only tekken.json"),
        ("model*", "pytorch_model.bin", "pytorch_model.bin.*save_pretrained"),
        ("model*", "consolidated.safetensors", "consolidated.safetensors but no model.safetensors"),
        ("none", "hf_quant_config.json", "quantized .modelopt"),
        ("model-00002*", "README.md", "it has no model-00002"),
    ],
)
def test_a_kind_of_repository_that_is_not_served_is_named_before_its_weights_come(
    refused, hub, tiny_folder, tmp_path, removed, added, told
):
    folder = variant(tiny_folder, tmp_path / "model")
    for file in folder.glob(removed):
        file.unlink()
    (folder / added).write_text("{}")
    hub.publish("a/model", folder)
    assert re.search(told, refused("a/model", **hub.environment))
    assert not fetched_weights(hub)


def test_the_engines_check_comes_before_the_weights(refused, hub, tiny_folder):
    hub.publish("a/model", tiny_folder)
    told = refused("a/model", "--context-length", 513, **hub.environment)
    assert "above the 512 that it was made for" in told and not fetched_weights(hub)


def test_a_fault_is_no_absent_file_and_a_whole_model_needs_no_hub(hub, tiny_folder, tmp_path):
    folder = variant(tiny_folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(TEMPLATE)
    hub.publish("a/model", folder)
    offline = hub.environment | {"HF_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}"}

    def archive(environment):
        return run("archive", "a/model", "--out", tmp_path, "--force", **environment)

    for name in ("additional_chat_templates/tool_use.jinja", "generation_config.json"):
        hub.failing = {name}
        assert f"HTTP 501 for its {name}" in archive(hub.environment).stderr
    assert "cannot be reached" in archive(offline).stderr
    hub.failing = set()
    said = archive(hub.environment).stdout
    assert "llama, 0.102M parameters in float32" in said and "on the native CPU kernel" in said
    assert said.index("llama") < said.index("Fetching model-")

    # A newer commit that has come only in part does not displace the whole one.
    hub.publish("a/model", variant(folder, tmp_path / "newer"))
    hub.failing = {"model-00002-of-00003.safetensors"}
    assert archive(hub.environment).returncode == 1
    (tmp_path / "model.mar").unlink()
    result = archive(offline)
    assert (result.returncode, result.stderr) == (0, "")  # a retry would be logged
    with zipfile.ZipFile(tmp_path / "model.mar") as zipped:
        assert zipped.read("additional_chat_templates/tool_use.jinja").decode() == TEMPLATE
        assert "generation_config.json" in zipped.namelist()


def test_revisions_have_versions_of_their_own_and_the_flags_reach_the_engine(
    hub, tiny_folder, tmp_path
):
    recommended = {"do_sample": True, "temperature": 0.6, "top_p": 0.95}
    first = hub.publish(
        "a/model", variant(tiny_folder, tmp_path / "a", generation_config=recommended)
    )
    save_tiny_model(tmp_path / "b", num_hidden_layers=1)
    second = hub.publish("a/model", tmp_path / "b", branch="small")
    flags = "--name one --name two --revision main --revision small --dtype bfloat16"
    flags += " --context-length 100 --kernel Portable"
    temp = tmp_path / ("long" * 30)
    temp.mkdir()
    environment = hub.environment | {"TMPDIR": str(temp)}
    with serve(tmp_path, "a/model", "a/model", *flags.split(), **environment) as server:
        models = server.ask("{ models { name version contextLength } }")
        assert [tuple(each.values()) for each in models] == [
            ("one", first[:12], 100),
            ("two", second[:12], 100),
        ]
        said = server.output.read_text()
        assert "ends at '<end>'; by default temperature 0.6, top_p 0.95" in said
        assert "native CPU kernel, portable" in said and "MB as bfloat16" in said
        assert server.query("completion", seeded(1, 1) | {"model": "a/model"})["model"] == "one"

        store = server.state / "model_store"
        assert run("archive", tiny_folder, "--out", store).returncode == 0
        server.manage("POST", "/models", url="tiny.mar", initial_workers=0).raise_for_status()
        assert list(temp.glob("*/models/*/model.safetensors.index.json"))
    assert not list(temp.glob("torchberry-*"))
