import zipfile

from tests.rigs.server import run, serve

REQUEST = {"prompt": "Once", "seed": [3], "temperature": 0.1, "minTokens": 40, "maxTokens": 40}


def test_an_archive_holds_its_draft_and_a_second_start_finds_the_int4_weights(
    tiny_folder, tmp_path
):
    flags = "--quantize", "int4", "--draft", tiny_folder
    assert run("archive", tiny_folder, "--out", tmp_path, *flags).returncode == 0
    with zipfile.ZipFile(tmp_path / "tiny.mar") as zipped:
        assert zipped.read("draft/config.json") == (tiny_folder / "config.json").read_bytes()

    with serve(tmp_path, tmp_path / "tiny.mar") as server:
        assert "as int4, and a draft of" in server.output.read_text()
        drafted = server.query("completion", REQUEST)["choices"]
    (kept,) = (tmp_path / "state" / "cache").rglob("*.bin")
    written = kept.stat().st_mtime_ns
    with serve(tmp_path, tiny_folder, "--quantize", "int4", "--no-speculation") as server:
        assert server.query("completion", REQUEST)["choices"] == drafted
    assert kept.stat().st_mtime_ns == written


def test_a_draft_that_is_absent_or_unwanted_is_refused(refused, tiny_folder, tmp_path):
    assert "config.json" in refused(tiny_folder, "--draft", tmp_path)
    assert "contradict" in refused(tiny_folder, "--draft", tiny_folder, "--no-speculation")
