"""The chat template that an operator gives to models that have none."""

import json
import re
from pathlib import Path

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from torchberry.problems import CommandError

FILE = "chat_template.jinja"


def read_template(file: Path) -> str:
    try:
        source = file.expanduser().read_text("utf-8-sig")
        if re.match(r'\s*\{\s*"', source):
            raise CommandError(f"{file} is JSON. Give a file that holds the template's text alone.")
        # transformers adds this tag to Jinja, to mark the assistant's text.
        plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation", r"\1with", source)
        ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except UnicodeError:
        raise CommandError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except jinja2.TemplateSyntaxError as problem:
        raise CommandError(f"{file}, line {problem.lineno}: {problem.message}") from None
    if "messages" not in source:
        raise CommandError(f"{file} is not a chat template: it never reads `messages`.")
    return source


def give_template(folder: Path, template: str) -> None:
    """Writes it among a model's files, unless they hold one."""
    config = folder / "tokenizer_config.json"
    has_own = config.exists() and json.loads(config.read_bytes()).get("chat_template")
    if not has_own and not (folder / FILE).exists():
        (folder / FILE).write_text(template, "utf-8")
