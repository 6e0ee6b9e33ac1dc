"""Friendli's V1ChatCompletionsRequest and OpenAI's chat request, as an `api` request."""

from typing import Any, Literal

from torchberry.api.formats import schema_text
from torchberry.api.requests import Chat, Message, Role
from torchberry.api.tools import Tool, ToolCall, ToolChoice
from torchberry.compat.controls import Body, ControlsBody, Int
from torchberry.compat.refusals import Spelling


class TextPart(Body):
    type: Literal["text"]
    text: str


class Called(Body):
    name: str
    arguments: str = ""


class CallBody(Body):
    id: str
    function: Called
    type: Literal["function"] | None = None


class MessageBody(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[CallBody] | None = None
    refusal: str | None = None

    # Clients send a reply back with keys of their own in it, so only these are refused.
    function_call: None = None
    audio: None = None
    prefix: Literal[False] | None = None
    partial: Literal[False] | None = None

    def to_message(self) -> Message:
        content = self.refusal if self.content is None else self.content
        return Message(
            Role.SYSTEM if self.role == "developer" else Role(self.role),
            "".join(part.text for part in content) if isinstance(content, list) else content,
            self.name,
            [
                ToolCall(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls or []
            ],
            self.tool_call_id,
        )


class Function(Body):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ToolBody(Body):
    type: Literal["function"]
    function: Function

    def to_tool(self) -> Tool:
        function = self.function
        schema = schema_text("tools", function.parameters) if function.parameters else None
        return Tool(function.name, function.description, schema)


class ChatBody(ControlsBody, kw_only=True):
    messages: list[MessageBody]
    tools: list[ToolBody] | None = None
    tool_choice: Literal["auto", "none", "required"] | ToolBody | None = None
    parallel_tool_calls: bool | None = None
    max_completion_tokens: Int | None = None
    logprobs: bool | None = None
    top_logprobs: Int | None = None
    add_special_tokens: Literal[False] | None = None

    @property
    def spelling(self) -> Spelling:
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return {**super().spelling, "max_tokens": limit, "tool_name": "tool_choice"}

    def to_request(self) -> Chat:
        own = self.given("logprobs", "top_logprobs")
        if self.max_completion_tokens is not None:
            own["max_tokens"] = self.max_completion_tokens
        choice = self.tool_choice
        return Chat(
            **self.given("model", "parallel_tool_calls"),
            messages=[message.to_message() for message in self.messages],
            tools=[tool.to_tool() for tool in self.tools or []],
            tool_choice=ToolChoice(choice.upper()) if isinstance(choice, str) else ToolChoice.AUTO,
            tool_name=choice.function.name if isinstance(choice, ToolBody) else None,
            controls=self.controls(**own),
        )
