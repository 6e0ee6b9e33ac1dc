"""How models mark their reasoning, and how they write tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str


THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<seed:think>", "</seed:think>"),
)


@dataclass(frozen=True)
class CallSyntax:
    """Each call is a JSON object of a name and arguments."""

    opener: str
    closer: str = ""
    in_list: bool = False
    """One opener, and then all calls in a JSON array."""
    bare: bool = False
    """A single call, which may also open the answer with no marker."""

    @property
    def arguments_key(self) -> str:
        return "parameters" if self.bare else "arguments"

    def heads(self, name: str) -> list[str]:
        """The ways that a call's object may begin, up to its arguments."""
        members = f'"name": "{name}", "{self.arguments_key}":'
        return ["{" + members] + ['{"type": "function", ' + members] * self.bare

    def write(self, calls: list[tuple[str, Any]]) -> str:
        objects = [
            as_inner_text(json.dumps({"name": name, self.arguments_key: value}, ensure_ascii=False))
            for name, value in calls
        ]
        if self.in_list:
            return f"{self.opener}[{', '.join(objects)}]"
        return "\n".join(
            text if self.bare else self.opener + text + self.closer for text in objects
        )


HERMES = CallSyntax("<tool_call>", "</tool_call>")
"""Qwen's too, and ours for a template that has none."""
LLAMA = CallSyntax("<|python_tag|>", bare=True)
MISTRAL = CallSyntax("[TOOL_CALLS]", in_list=True)

MARKERS = (
    *(marker for each in THINKING for marker in (each.opener, each.closer)),
    *(HERMES.opener, HERMES.closer, LLAMA.opener, MISTRAL.opener),
)


def as_inner_text(text: str) -> str:
    """So that it cannot close a tag that we put round it. JSON reads `\\/` as a slash."""
    return re.sub("/(?=(tools|tool_call|tool_response)>)", r"\\/", text)
