"""Turns messages and tools into a prompt by the model's template, run in Jinja's sandbox."""

import re
from dataclasses import dataclass
from typing import Any

from torchberry.api.errors import RequestError, bad_input
from torchberry.api.requests import Message, Role
from torchberry.api.tools import Tool, ToolCall
from torchberry.engine.text.control_tokens import ControlTokens
from torchberry.engine.text.conversation import (
    INSTRUCTIONS,
    Turn,
    read_tools,
    read_turns,
    with_calls_as_text,
    with_tools_as_text,
)
from torchberry.engine.text.syntax import HERMES, LLAMA, MARKERS, MISTRAL, THINKING, CallSyntax

# What a template does with these tells what it can do.
TRIAL_TOOL = Tool("trial", "TRIAL_TOOL", '{"type":"object","properties":{"a":{"type":"string"}}}')
TRIAL_QUESTION = [Message(Role.USER, "Hello")]
TRIAL_SYSTEM = [Message(Role.SYSTEM, "TRIAL_SYSTEM"), *TRIAL_QUESTION]
TRIAL_ANSWER = [*TRIAL_QUESTION, Message(Role.ASSISTANT, "TRIAL_ANSWER")]
TRIAL_HISTORY = [
    *TRIAL_QUESTION,
    Message(Role.ASSISTANT, tool_calls=[ToolCall("abcdefghi", "trial", '{"a": "TRIAL_CALL"}')]),
    Message(Role.TOOL, "TRIAL_RESULT", tool_call_id="abcdefghi"),
]
SIGNS_OF_SYNTAX = {
    MISTRAL: r"\[TOOL_CALLS\]\s*\[",
    HERMES: r"<tool_call>\s*\{",
    LLAMA: r'\{"name": [^,{]+, "parameters": ',
}


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    last_marker: str | None
    """The thinking marker with which the template has begun the reply."""


class ChatTemplate:
    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        source = str(pretrained.chat_template)
        spelled = " ".join((source, INSTRUCTIONS, *MARKERS))
        self._controls = ControlTokens(pretrained.backend_tokenizer, spelled)
        self.thinking = next((each for each in THINKING if each.closer in source), None)
        # A multimodal model's template may take only lists of parts, and drop a string in silence.
        self._takes_parts = False
        if "Hello" not in self._try(TRIAL_QUESTION, []):
            self._takes_parts = True
            self._takes_parts = "Hello" in self._try(TRIAL_QUESTION, [])
        own = self._own_syntax()
        self.syntax = own or HERMES
        self._takes_tools = own is not None
        self._tools_role = "system" if "TRIAL_SYSTEM" in self._try(TRIAL_SYSTEM, []) else "user"
        # A model may keep one template for conversations with tools, and one for those without.
        histories = (self._try(TRIAL_HISTORY, tools) for tools in ([], [TRIAL_TOOL]))
        self._takes_calls = [own and "TRIAL_CALL" in h and "TRIAL_RESULT" in h for h in histories]
        self.end_of_turn = self._end_of_turn()
        """The control token that follows an answer, if one does."""

    def prompt(self, messages: list[Message], tools: list[Tool]) -> ChatPrompt:
        turns = self._controls.hide(read_turns(messages, short_ids=self.syntax is MISTRAL))
        functions = self._controls.hide(read_tools(tools))
        if not self._takes_calls[bool(tools)]:
            turns = with_calls_as_text(turns, self.syntax)
        if tools and not self._takes_tools:
            turns, functions = with_tools_as_text(turns, functions, self._tools_role), []
        text = self._render(turns, functions)
        markers = (self.thinking.opener, self.thinking.closer) if self.thinking else ()
        last_marker = next(filter(text.rstrip().endswith, markers), None)
        return ChatPrompt(self._controls.encode(text), last_marker)

    def ends_with_our_tags(self, messages: list[Message], tools: list[Tool]) -> bool:
        return messages[-1].role is Role.TOOL and not self._takes_calls[bool(tools)]

    def _render(self, turns: list[Turn], tools: list[Turn], opens_answer: bool = True) -> str:
        if self._takes_parts:
            turns = [n | {"content": [{"type": "text", "text": n["content"]}]} for n in turns]
        try:
            return str(
                self._pretrained.apply_chat_template(
                    turns, tools=tools or None, add_generation_prompt=opens_answer, tokenize=False
                )
            )
        except Exception as problem:  # a template is a program, and may raise anything
            reason = self._controls.show(str(problem))[:500]
            message = f"The model's chat template refuses these messages: {reason}"
            raise bad_input("messages", message) from None

    def _try(self, messages: list[Message], tools: list[Tool], opens_answer: bool = True) -> str:
        try:
            turns = read_turns(messages, short_ids=False)
            return self._render(turns, read_tools(tools), opens_answer)
        except RequestError:
            return ""

    def _end_of_turn(self) -> int | None:
        """Of the last turn: gpt-oss ends earlier ones with a token that also ends its reasoning."""
        after = self._try(TRIAL_ANSWER, [], opens_answer=False).partition("TRIAL_ANSWER")[2]
        return self._controls.leading(after.lstrip())

    def _own_syntax(self) -> CallSyntax | None:
        """None if the template drops tools, or writes calls in a form that we cannot read."""
        text = self._try(TRIAL_HISTORY, [TRIAL_TOOL]) or self._try(TRIAL_QUESTION, [TRIAL_TOOL])
        found = (syntax for syntax, sign in SIGNS_OF_SYNTAX.items() if re.search(sign, text))
        return next(found, None) if "TRIAL_TOOL" in text else None
