"""Reads prompts into tokens and back, and makes the refusals that need the model."""

from collections.abc import Iterator
from dataclasses import dataclass

from api.controls import Controls
from api.errors import ErrorCode, bad_input, error
from api.events import Counted, Decoded, Token
from api.requests import Chat, CountTokens, Detokenize, Generate, Message
from engine.model import Model
from engine.text.output import Stops

TOKENS_PER_EVENT = 4096
CHARACTERS_PER_EVENT = 65536


@dataclass(frozen=True)
class Plan:
    """A generation that the model can run."""

    prompt: list[int]
    max_tokens: int
    controls: Controls
    stops: Stops
    opens_text: bool
    """The output is a text of its own, not the rest of the prompt's."""


def plan_generation(model: Model, request: Generate) -> Plan:
    if isinstance(request, Chat):
        field, prompt = "messages", _chat_tokens(model, request.messages)
    elif request.prompt is not None:
        field, prompt = "prompt", model.tokenizer.encode(request.prompt)
    else:
        field, prompt = "tokens", request.tokens or []
    if not prompt:
        raise bad_input(field, "The prompt has no tokens.")
    check_ids(model, field, prompt)
    controls = request.controls
    max_tokens = _max_tokens(model, field, len(prompt), controls)
    return Plan(prompt, max_tokens, controls, Stops(controls.stop), isinstance(request, Chat))


def count_tokens(model: Model, request: CountTokens) -> Iterator[Counted]:
    prompts = (
        [_chat_tokens(model, request.messages)]
        if request.messages
        else map(model.tokenizer.encode, request.prompts or [])
    )
    for ids in prompts:
        for start in range(0, len(ids) or 1, TOKENS_PER_EVENT):
            end = start + TOKENS_PER_EVENT
            yield Counted(
                [Token(id, model.tokenizer.data(id)) for id in ids[start:end]], end >= len(ids)
            )


def detokenize(model: Model, request: Detokenize) -> Iterator[Decoded]:
    check_ids(model, "token_ids", request.token_ids)
    text = model.tokenizer.decode(request.token_ids)
    for start in range(0, len(text), CHARACTERS_PER_EVENT):
        yield Decoded(text[start : start + CHARACTERS_PER_EVENT])


def check_ids(model: Model, field: str, ids: list[int]) -> None:
    for id in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= id < model.vocabulary:
            message = (
                f"`{field}` holds the id {id}; the model's run from 0 to {model.vocabulary - 1}."
            )
            raise bad_input(field, message)


def _chat_tokens(model: Model, messages: list[Message]) -> list[int]:
    if model.chat_template is None:
        raise bad_input("messages", "This model has no chat template. Ask for a completion.")
    return model.chat_template.encode(messages)


def _max_tokens(model: Model, prompt_field: str, prompt_tokens: int, controls: Controls) -> int:
    room = model.context_length - prompt_tokens
    sizes = f"The prompt has {prompt_tokens} tokens and the model holds {model.context_length}"
    lengths = {
        prompt_field: 1,
        "max_tokens": controls.max_tokens,
        "min_tokens": controls.min_tokens,
    }
    for field, length in lengths.items():
        if (length or 0) > room:
            advice = f", so `{field}` can be {room} at most." if room > 0 else ". Shorten it."
            raise error(
                ErrorCode.CONTEXT_LENGTH_EXCEEDED,
                sizes + advice,
                field,
                prompt_tokens=prompt_tokens,
                context_length=model.context_length,
            )
    return controls.max_tokens or room
