"""What a client can ask of a model."""

import enum

import msgspec

from api import limits
from api.checks import check_count, check_one_of, check_range, check_texts
from api.controls import Controls
from api.embeddings import Replacement, SoftPrompt, check_embeddings
from api.errors import bad_input


class Role(enum.Enum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"


class Message(msgspec.Struct, frozen=True, omit_defaults=True):
    role: Role
    content: str | None = None
    name: str | None = None


class _Request(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    model: str | None = None
    """A name, optionally followed by `@version`. None is the default model."""


class Completion(_Request, frozen=True, kw_only=True):
    prompt: str | None = None
    tokens: list[int] | None = None
    soft_prompts: list[SoftPrompt] = []
    replace_embeddings: list[Replacement] = []
    position_ids: list[int] = []
    generation_offset: int | None = None
    controls: Controls = msgspec.field(default_factory=Controls)

    def check(self) -> None:
        check_one_of(prompt=self.prompt, tokens=self.tokens)
        check_texts("prompt", [self.prompt or ""], limits.TEXT_CHARACTERS)
        check_embeddings(self.soft_prompts, self.replace_embeddings)
        check_range("position_ids", min(self.position_ids, default=0), 0)
        check_range("generation_offset", self.generation_offset, 0)
        self.controls.check()


class Chat(_Request, frozen=True, kw_only=True):
    messages: list[Message]
    controls: Controls = msgspec.field(default_factory=Controls)

    def check(self) -> None:
        _check_messages(self.messages)
        self.controls.check()


class CountTokens(_Request, frozen=True, kw_only=True):
    prompts: list[str] | None = None
    messages: list[Message] | None = None

    def check(self) -> None:
        check_one_of(prompts=self.prompts, messages=self.messages)
        if self.messages is not None:
            _check_messages(self.messages)
        if self.prompts is not None:
            check_count("prompts", self.prompts, 1, limits.PROMPTS)
            check_texts("prompts", self.prompts, limits.TEXT_CHARACTERS)


class Detokenize(_Request, frozen=True, kw_only=True):
    token_ids: list[int]

    def check(self) -> None:
        """Only the model knows which ids exist."""


Generate = Completion | Chat
Request = Completion | Chat | CountTokens | Detokenize


def _check_messages(messages: list[Message]) -> None:
    check_count("messages", messages, 1, limits.MESSAGES)
    for index, message in enumerate(messages):
        if message.content is None:
            raise bad_input("messages", f"Message {index} has no `content`.")
    texts = (text or "" for message in messages for text in (message.content, message.name))
    check_texts("messages", texts, limits.TEXT_CHARACTERS)
