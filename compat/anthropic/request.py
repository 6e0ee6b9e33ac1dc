"""A request to create a message, as an `api` request."""

from collections.abc import Iterator
from typing import Any, Literal

from torchberry.api.checks import refuse_with
from torchberry.api.controls import Controls
from torchberry.api.errors import bad_input
from torchberry.api.formats import schema_text
from torchberry.api.requests import Chat, Message, Part, ReasoningEffort, Role
from torchberry.api.tools import Tool, ToolCall, ToolChoice
from torchberry.compat.chat_request import Effort, Function, effort_of, variables_of
from torchberry.compat.controls import Body, FlatFormatBody, Int
from torchberry.compat.pictures import file_of
from torchberry.compat.refusals import Spelling
from torchberry.compat.turns import in_paragraphs, join_turns, paragraphs

SPELLING = {
    "stop": "stop_sequences",
    "reasoning": "thinking",
    "reasoning_effort": "thinking",
    "template_variables": "chat_template_kwargs",
    "tool_name": "tool_choice",
    "tool_calls": "tool_use",
    "tool_call_id": "tool_use_id",
    "continue_final_message": "assistant prefill",
}
TOOL_CHOICES = {"any": ToolChoice.REQUIRED, "none": ToolChoice.NONE}
MEDIUM_BUDGET, HIGH_BUDGET = 4096, 16384


class TextBlock(Body, tag="text"):
    text: str

    def to_part(self) -> Part:
        return self.text


class ImageSource(Body):
    type: Literal["base64", "url", "file"]
    data: str | None = None
    url: str | None = None


class ImageBlock(Body, tag="image"):
    source: ImageSource

    def to_part(self) -> Part:
        return file_of(self.source.url if self.source.type == "url" else self.source.data)


class ThinkingBlock(Body, tag="thinking"):
    thinking: str


class RedactedThinkingBlock(Body, tag="redacted_thinking"):
    """Only Anthropic can read it."""


class ToolUseBlock(Body, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(Body, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextBlock | ImageBlock] | None = None
    is_error: bool | None = None

    def to_message(self) -> Message:
        blocks = [TextBlock(self.content)] if isinstance(self.content, str) else self.content
        parts = in_paragraphs(block.to_part() for block in blocks or [])
        # Templates have no place for the flag, and the model must know that the call failed.
        if self.is_error and not (parts and parts[0][:5].lower() == "error"):
            parts.insert(0, "Error: ")
        return Message.of(Role.TOOL, parts, tool_call_id=self.tool_use_id)


Block = (
    TextBlock | ImageBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock
)


class MessageBody(Body):
    role: Literal["system", "user", "assistant"]
    content: str | list[Block]

    def blocks(self) -> Iterator[Message]:
        role, content = Role(self.role), self.content or ""
        for block in [TextBlock(content)] if isinstance(content, str) else content:
            match block:
                case TextBlock() | ImageBlock():
                    yield Message.of(role, [block.to_part()])
                case ThinkingBlock():
                    yield Message(role, reasoning=block.thinking)
                case ToolUseBlock():
                    call = ToolCall(block.id, block.name, schema_text("messages", block.input))
                    yield Message(role, tool_calls=[call])
                case ToolResultBlock():
                    yield block.to_message()


class ToolBody(Body):
    name: str
    type: Literal["custom"] | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    input_examples: list[dict[str, Any]] | None = None

    def to_tool(self) -> Tool:
        examples = [f"Example: {schema_text('tools', each)}" for each in self.input_examples or []]
        description = paragraphs([self.description, *examples]) or None
        return Function(self.name, description, self.input_schema, self.strict).to_tool()


class ToolChoiceBody(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def to_fields(self) -> dict[str, Any]:
        if self.type == "tool" and self.name is None:
            raise bad_input("tool_choice.name", "`tool_choice.name` is required.")
        return {
            "tool_choice": TOOL_CHOICES.get(self.type, ToolChoice.AUTO),
            "tool_name": self.name if self.type == "tool" else None,
            "parallel_tool_calls": not self.disable_parallel_tool_use,
        }


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Int | None = None


class OutputConfig(Body, forbid_unknown_fields=True):
    effort: Effort | None = None
    format: FlatFormatBody | None = None


class MessagesBody(Body):
    messages: list[MessageBody]
    model: str | None = None
    system: str | list[TextBlock] | None = None
    stream: bool | None = None

    tools: list[ToolBody] | None = None
    tool_choice: ToolChoiceBody | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: FlatFormatBody | None = None
    """The earlier name of `output_config.format`."""
    chat_template_kwargs: dict[str, Any] | None = None

    max_tokens: Int | None = None
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Int | None = None

    @property
    def spelling(self) -> Spelling:
        format = "output_format" if self.output_format else "output_config.format"
        return SPELLING | {"response_format": format}

    def to_request(self) -> Chat:
        config = self.output_config or OutputConfig()
        if config.format:
            refuse_with("`output_config.format`", {"output_format": self.output_format})
        format = config.format or self.output_format
        blocks = [Message(Role.SYSTEM, system)] if (system := _text(self.system)) else []
        turns = join_turns(blocks + [block for each in self.messages for block in each.blocks()])
        if turns[-1:] == [Message(Role.ASSISTANT, "")]:
            turns.pop()
        return Chat(
            model=self.model,
            messages=turns,
            # An assistant's message at the end is a prefill.
            continue_final_message=any(
                last.role is Role.ASSISTANT and not last.tool_calls for last in turns[-1:]
            ),
            tools=[tool.to_tool() for tool in self.tools or []],
            **(self.tool_choice or ToolChoiceBody()).to_fields(),
            reasoning_effort=self._effort(effort_of(config.effort)),
            template_variables=variables_of(self.chat_template_kwargs),
            controls=Controls(
                **self.given("max_tokens", "temperature", "top_p", "top_k"),
                # Clients must send one, and choose it for models with far longer contexts.
                clamp_max_tokens=True,
                stop=self.stop_sequences or [],
                response_format=format.to_format() if format else None,
            ),
        )

    def _effort(self, named: ReasoningEffort | None) -> ReasoningEffort | None:
        if self.thinking is None:
            return named or ReasoningEffort.NONE
        if self.thinking.type == "disabled":
            return ReasoningEffort.NONE
        budget = self.thinking.budget_tokens
        if named or budget is None:
            return named
        if budget < MEDIUM_BUDGET:
            return ReasoningEffort.LOW
        return ReasoningEffort.MEDIUM if budget < HIGH_BUDGET else ReasoningEffort.HIGH


def _text(content: str | list[TextBlock] | None) -> str:
    if isinstance(content, str):
        return content
    return paragraphs(block.text for block in content or [])
