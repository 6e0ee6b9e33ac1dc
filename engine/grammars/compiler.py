"""Writes a request's format and tools as grammars, and compiles them within stated limits."""

import functools
import json
import re
import signal
import subprocess
import sys
from collections.abc import Callable

from llguidance import regex_to_lark

from torchberry.api.errors import RequestError, bad_input
from torchberry.api.formats import FIELD, ResponseFormat
from torchberry.api.tools import Tool
from torchberry.engine.grammars import trial
from torchberry.engine.grammars.grammar import Grammar, refusal, unspellable
from torchberry.engine.grammars.schemas import Schema
from torchberry.engine.grammars.vocabulary import Vocabulary
from torchberry.engine.text.conversation import read_parameters
from torchberry.engine.text.json_text import read_json
from torchberry.engine.text.syntax import CallSyntax
from torchberry.engine.text.tokenizer import Tokenizer

MAX_CACHED = 64
PLACE = re.compile(r"at (\d+)\(\d+\): ")
"""The line and column of an error, in a grammar that the client never sees."""


class Compiler:
    """Any thread may use it. llguidance lets go of the GIL while it compiles."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.vocabulary = Vocabulary(tokenizer, size)
        self._tokenizer = tokenizer
        self._cached: Callable[[str, str], Grammar] = functools.lru_cache(MAX_CACHED)(
            functools.partial(_compile, self.vocabulary)
        )

    def marker(self, marker: str) -> Grammar:
        return self._grammar(FIELD, [f"body: {self._marker(marker)}"], {})

    def format(self, format: ResponseFormat) -> Grammar:
        if format.choices is not None:
            if not all(map(self.vocabulary.can_spell, format.choices)):
                raise unspellable(FIELD)
            choices = " | ".join(map(_literal, format.choices))
            return self._grammar(FIELD, [f"body: TEXT\nTEXT: {choices}"], {})
        if format.regex is not None:
            pattern = regex_to_lark(format.regex or "()", "dw")
            return self._grammar(FIELD, [f"body: /{pattern}/"], {})
        schema = read_json(format.json_schema or "", FIELD, "The schema")
        if schema is not True and not isinstance(schema, dict):
            raise bad_input(FIELD, "A JSON Schema must be an object.")
        return self._grammar(FIELD, ["body: ", {} if schema is True else schema], {})

    def calls(self, tools: list[Tool], syntax: CallSyntax, several: bool) -> Grammar:
        parts: list[str | Schema] = []
        for index, tool in enumerate(tools):
            heads = " | ".join(map(_literal, syntax.heads(tool.name)))
            parts += f'tool{index}: ({heads}) " "? ', _arguments(tool), "\n"
        any_tool = " | ".join(f"tool{index}" for index in range(len(tools)))
        own_id = '/, "id": "[A-Za-z0-9]{9}"/?' if syntax.in_list else ""
        parts.append(
            f'call: ({any_tool}) {own_id} "}}"\nbody: {self._around_calls(syntax, several)}'
        )
        first_line = trial.OPENING.count("\n") + 1
        places = {line: f"in {tool.name}, " for line, tool in enumerate(tools, first_line)}
        return self._grammar("tools", parts, places)

    def _around_calls(self, syntax: CallSyntax, several: bool) -> str:
        opener = self._marker(syntax.opener)
        if syntax.bare:
            return f"{opener}? call"
        if syntax.in_list:
            return f'{opener} " "? "[" call ' + '(", " call)* ' * several + '"]"'
        one = f'{opener} "\\n"? call "\\n"? {self._marker(syntax.closer)}'
        return f'({one} "\\n"?)+' if several else one

    def _marker(self, marker: str) -> str:
        ids = self.vocabulary.ids_of(self._tokenizer.marker(marker))
        return f"<[{ids[0]}]>" if ids[0] < self.vocabulary.size else _literal(marker)

    def _grammar(self, field: str, parts: list[str | Schema], places: dict[int, str]) -> Grammar:
        try:
            return self._cached(field, json.dumps(parts))
        except RequestError as problem:
            message = PLACE.sub(lambda at: places.get(int(at[1]), ""), problem.failure.message)
            if len(parts) > 1:  # in a schema, llguidance does not say which keyword holds a regex
                message = re.sub("(?i)regex", "`pattern`", message, count=1)
            raise bad_input(field, message) from None


def _compile(vocabulary: Vocabulary, field: str, parts: str) -> Grammar:
    command = [sys.executable, "-P", "-m", trial.__name__]  # -P: nothing from the model's folder
    tried = subprocess.run(command, input=parts.encode(), capture_output=True)
    if tried.returncode == -signal.SIGPROF:
        raise refusal(field, f"it is too complex to compile within the limit of {trial.SECONDS} s.")
    if tried.returncode < 0:
        raise refusal(field, "its properties or references run past the compiler's depth limit.")
    tried.check_returncode()
    return Grammar(vocabulary, json.loads(tried.stdout), field)


def _arguments(tool: Tool) -> Schema:
    schema: Schema = {"type": "object", **(read_parameters(tool) or {"properties": {}})}
    if schema.get("properties") == {} and not schema.get("required"):
        schema.setdefault("additionalProperties", False)
    return schema


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
