import json

import pytest

from tests.rigs.models import byte_tokenizer
from torchberry.cli.models.templates import give_template, read_template, template_of
from torchberry.cli.terminal import CommandError

SOURCE = "{% for m in messages %}{%- generation -%}é{% break %}{%- endgeneration %}{% endfor %}"
LINES = "{% for m in messages %}{{ m.role }}\n{{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize(
    ("saved", "told"),
    [
        (SOURCE.encode("utf-16"), "not UTF-8"),
        (SOURCE.encode("cp1252"), "not UTF-8"),
        (b"\n{% for m in messages %}", "line 2"),
        (b"", "never reads `messages`"),
        (json.dumps({"chat_template": SOURCE}).encode(), "JSON"),
        (json.dumps([{"name": "default", "template": SOURCE}]).encode(), "JSON"),
        (f'"chat_template": {json.dumps(LINES)},'.encode(), "JSON"),
        (f"{json.dumps(LINES)}\r\n".encode(), "in quotes"),
        (f"{json.dumps(LINES)},".encode(), "in quotes"),
        (repr(LINES).encode(), "in quotes"),
        (json.dumps(LINES)[1:-1].encode(), "line ends"),
        (json.dumps('{{ messages[0]["content"] }}')[1:-1].encode(), "backslashes"),
        (f"```jinja\n{LINES}\n```".encode(), "Markdown"),
    ],
)
def test_a_file_that_is_no_template_is_refused_with_its_cause(tmp_path, saved, told):
    (tmp_path / "file").write_bytes(saved)
    with pytest.raises(CommandError, match=told):
        read_template(tmp_path / "file")


@pytest.mark.parametrize("own", [None, "{{ messages }}"])
def test_only_a_model_with_no_template_gets_the_file(tmp_path, own):
    (tmp_path / "file").write_text(SOURCE)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": own}))
    give_template(tmp_path, template_of(tmp_path / "file", replaces=False))
    assert [file.read_text() for file in tmp_path.glob("*.jinja")] == [SOURCE] * (own is None)


def test_a_replacing_template_is_the_only_one_that_transformers_finds(tmp_path):
    pretrained = byte_tokenizer()
    pretrained.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    pretrained.save_pretrained(tmp_path)
    (tmp_path / "file").write_text(SOURCE)
    give_template(tmp_path, template_of(tmp_path / "file", replaces=True))
    assert type(pretrained).from_pretrained(tmp_path).chat_template == SOURCE
    with pytest.raises(CommandError, match="needs --chat-template"):
        template_of(None, replaces=True)


@pytest.mark.parametrize("source", [LINES, r"""{{ messages[0].role + '\n' + "\"" }}"""])
def test_escapes_that_are_the_templates_own_are_no_fault(tmp_path, source):
    (tmp_path / "file").write_text(source)
    assert read_template(tmp_path / "file") == source
