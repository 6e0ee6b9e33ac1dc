"""The schema's input types, and their translation into `api` requests."""

from typing import Any

import strawberry

from api import requests
from api.controls import Controls
from graphql_server.scalars import UInt64

strawberry.enum(requests.Role, description="Who wrote a message.")

MODEL = "A served model's name, optionally followed by `@version`. Default: the default model."


def optional(description: str) -> Any:
    """Null means the same as leaving the field out. The defaults themselves are `api`'s."""
    return strawberry.field(default=strawberry.UNSET, description=description)


def given(source: object, *names: str) -> dict[str, Any]:
    values = {name: getattr(source, name) for name in names}
    return {
        n: value
        for n, value in values.items()
        if value is not None and value is not strawberry.UNSET
    }


@strawberry.input(description="One turn of a conversation.")
class MessageInput:
    role: requests.Role = strawberry.field(description="Who wrote it.")
    content: str | None = optional("Its text. A control token's spelling in it stays text.")
    name: str | None = optional("Its author's name, for templates that use one.")

    def to_message(self) -> requests.Message:
        return requests.Message(**given(self, "role", "content", "name"))


@strawberry.input
class ControlsInput:
    """The fields that completions and chats share."""

    model: str | None = optional(MODEL)
    max_tokens: int | None = optional("The most tokens to write. Default: all that fit.")
    min_tokens: int | None = optional("No end token or stop ends a shorter output. Default: 0.")
    stop: list[str] | None = optional("Texts that end a choice. The text that matched is left out.")
    seed: list[UInt64] | None = optional("Makes a sample repeatable. Default: a random one.")
    temperature: float | None = optional("0 picks the likeliest token. Default: 1.")
    top_k: int | None = optional("Sample from this many of the likeliest tokens. Default: all.")
    top_p: float | None = optional("Sample from the likeliest tokens that hold this mass, 0 to 1.")
    min_p: float | None = optional("Drop tokens below this share of the likeliest one, 0 to 1.")

    def controls(self) -> Controls:
        return Controls(**given(self, *Controls.__struct_fields__))


@strawberry.input(description="A prompt to continue, and how.")
class CompletionInput(ControlsInput):
    prompt: str | None = optional("Give either `prompt` or `tokens`.")
    tokens: list[int] | None = optional("The prompt as token ids, used as they are.")

    def to_request(self) -> requests.Completion:
        fields = given(self, "model", "prompt", "tokens")
        return requests.Completion(**fields, controls=self.controls())


@strawberry.input(description="A conversation to answer, and how.")
class ChatInput(ControlsInput):
    messages: list[MessageInput] = strawberry.field(description="The conversation so far.")

    def to_request(self) -> requests.Chat:
        messages = [message.to_message() for message in self.messages]
        return requests.Chat(**given(self, "model"), messages=messages, controls=self.controls())


@strawberry.input(description="Give either `prompts`, or `messages`, which count as one prompt.")
class TokenCountInput:
    model: str | None = optional(MODEL)
    prompts: list[str] | None = optional("Texts to count as `completion` would read them.")
    messages: list[MessageInput] | None = optional("A conversation to count as `chat` would.")

    def to_request(self) -> requests.CountTokens:
        fields = given(self, "model", "prompts", "messages")
        if "messages" in fields:
            fields["messages"] = [message.to_message() for message in fields["messages"]]
        return requests.CountTokens(**fields)
