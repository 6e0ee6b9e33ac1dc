"""The two texts of `@generate`: sandboxed Jinja over the arguments and the token's claims."""

import difflib
import itertools
import json
import logging
import re
from collections.abc import Collection
from typing import Any

import jinja2
from graphql import StringValueNode
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from torchberry.api.errors import ErrorCode, error
from torchberry.app_schema.mistakes import Mistake


class _Missing(jinja2.ChainableUndefined):
    """A claim that a token lacks may be asked after, and is never printed as nothing."""

    __slots__ = ()
    __str__ = jinja2.Undefined._fail_with_undefined_error


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """An input field may be called `items` or `values`, as a dict's methods are."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _printed(value: object) -> object:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else value


_JINJA = _Environment(undefined=_Missing, finalize=_printed, trim_blocks=True, lstrip_blocks=True)


class Template:
    def __init__(self, node: StringValueNode, known: Collection[str]) -> None:
        self._node = node
        try:
            tree = _JINJA.parse(node.value)
            # Jinja leaves out the names of its globals, which an argument may have too: `range`.
            shadowing = {each.name for each in tree.find_all(nodes.Name) if each.name in known}
            self.names = meta.find_undeclared_variables(tree) | shadowing
            self._template = _JINJA.from_string(node.value)
        except jinja2.TemplateSyntaxError as problem:
            line = "".join(node.value.split("\n")[problem.lineno - 1 : problem.lineno])
            way = "Mend it, or put braces that are only text between {% raw %} and {% endraw %}."
            message = f"This template is not valid: {str(problem.message).rstrip('.')}. {way}"
            raise self._mistake(re.escape(line.strip()), message) from None
        for name in sorted(self.names - set(known)):
            near = difflib.get_close_matches(name, known, 1) or known
            message = f"`{name}` is no argument of this field. Add it, or use {' or '.join(near)}."
            raise self._mistake(rf"\{{[{{%][^}}]*?\b({re.escape(name)})\b", message)
        if any(tree.find_all((nodes.Include, nodes.Extends, nodes.Import, nodes.FromImport))):
            message = "A template reads no other file. Paste the text here."
            raise self._mistake(r"\{%-?\s*(include|extends|import|from)", message)
        self.fixed_start = _fixed_start(tree)
        """What every rendering begins with."""
        self.is_fixed = not self.names and self.fixed_start == self.render({})

    def render(self, variables: dict[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as problem:  # a template is a program, and may raise anything
            # The exception's message may quote the template, or what a client sent.
            reason = f"This template raised {type(problem).__name__}."
            if isinstance(problem, jinja2.UndefinedError):
                reason = 'A claim or a field is missing. Give it a default: {{ x | default("") }}.'
            if not variables:
                raise self._mistake("", reason) from None
            logging.getLogger("torchberry").error("%s", self._mistake("", reason))
            message = "The app could not write its prompt. The server's log says why."
            raise error(ErrorCode.INTERNAL, message) from None

    def _mistake(self, pattern: str, message: str) -> Mistake:
        """Where the pattern, or its group, stands in the string as it is written in the file."""
        place = self._node.loc
        assert place
        found = re.compile(pattern).search(place.source.body, place.start, place.end)
        offset = found.start(found.lastindex or 0) if found else place.start
        return Mistake(place.source, offset, message)


def _fixed_start(tree: nodes.Template) -> str:
    outputs: Any = itertools.takewhile(lambda node: isinstance(node, nodes.Output), tree.body)
    parts = (part for output in outputs for part in output.nodes)
    texts: Any = itertools.takewhile(lambda part: isinstance(part, nodes.TemplateData), parts)
    return "".join(text.data for text in texts)
