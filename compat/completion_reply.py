"""A generation as the JSON that both Friendli's and OpenAI's clients read, whole or streamed."""

import abc
import itertools
import secrets
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torchberry.api.events import Token
from torchberry.compat.token_stream import StreamedToken, reason_name
from torchberry.compat.writing import Json, encode, event
from torchberry.gateway.generation import Choice, Generation
from torchberry.gateway.pieces import json_parts, lazily

DONE = b"data: [DONE]\n\n"
TOKENS_PER_RUN, RICH_TOKENS_PER_RUN = 2048, 32
"""So many are written at once; a rich one has its alternatives."""


class ResponseWriter(abc.ABC):
    ID_PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": generation.model,
        }

    def whole(self) -> Iterator[bytes]:
        choices = lazily(self._choice, self._generation.choices, 1)
        body = {**self._head, "object": self.WHOLE, "choices": choices, "usage": self._usage()}
        if ids := self._generation.soft_prompt_ids:
            body["soft_prompt_ids"] = ids
        return json_parts(body, encode)

    @abc.abstractmethod
    def events(self, streamed: StreamedToken) -> Iterator[bytes]: ...

    def closing(self, with_usage: bool) -> Iterator[bytes]:
        yield (self._chunk([], usage=self._usage()) if with_usage else b"") + DONE

    @abc.abstractmethod
    def _choice(self, choice: Choice) -> Json: ...

    def _chunk(self, choices: list[Json], **others: Any) -> bytes:
        return event({**self._head, "object": self.CHUNK, "choices": choices, **others})

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


class CompletionWriter(ResponseWriter):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._offsets: Counter[int] = Counter()

    def events(self, streamed: StreamedToken) -> Iterator[bytes]:
        index = streamed.choice.index
        # Friendli's client reads these at the top, and OpenAI's in `choices`.
        news = {"index": index, "text": streamed.text, "token": streamed.token.id}
        choice = {
            **news,
            **_scores([streamed.token], self._offsets[index]),
            "finish_reason": reason_name(streamed.finish_reason),
        }
        self._offsets[index] += _characters(streamed.token)
        yield self._chunk([choice], event="token_sampled", **news)

    def closing(self, with_usage: bool) -> Iterator[bytes]:
        # Friendli's client needs the whole result here, and reads a comment. OpenAI's would
        # repeat its text, but skips a comment.
        return itertools.chain([b": "], self.whole(), [b"\n\n"], super().closing(with_usage))

    def _choice(self, choice: Choice) -> Json:
        return {
            **_ending(choice),
            "text": choice.text,
            "tokens": [token.id for token in choice.tokens],
            **_scores(choice.tokens, 0),
        }


class ChatWriter(ResponseWriter):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def events(self, streamed: StreamedToken) -> Iterator[bytes]:
        # The role and the finish reason get chunks of their own, as clients know them from OpenAI.
        if streamed.place == 0:
            yield self._delta(streamed, {"role": "assistant", "content": ""})
        calls = [
            {
                "index": part.index,
                **_call(streamed.choice.call_ids[part.index], part.name, part.arguments),
            }
            if part.name
            else {"index": part.index, "function": {"arguments": part.arguments}}
            for part in streamed.call_parts
        ]
        news = _filled(
            content=streamed.text, reasoning_content=streamed.reasoning, tool_calls=calls
        )
        logprobs = _chat_logprobs([streamed.token])
        if news or logprobs:
            yield self._delta(streamed, news, logprobs=logprobs)
        if streamed.finish_reason:
            yield self._delta(streamed, {}, finish_reason=reason_name(streamed.finish_reason))

    def _delta(self, streamed: StreamedToken, delta: Json, **others: Any) -> bytes:
        blank = {"index": streamed.choice.index, "logprobs": None, "finish_reason": None}
        return self._chunk([{**blank, "delta": delta, **others}])

    def _choice(self, choice: Choice) -> Json:
        calls = [_call(call.call_id, call.name, call.arguments) for call in choice.tool_calls]
        message = {
            "role": "assistant",
            "content": choice.text or (None if calls else ""),
            **_filled(reasoning_content=choice.reasoning, tool_calls=calls),
        }
        return {**_ending(choice), "message": message, "logprobs": _chat_logprobs(choice.tokens)}


def _filled(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def _ending(choice: Choice) -> Json:
    return {
        "index": choice.index,
        "seed": choice.seed,
        "finish_reason": reason_name(choice.finish_reason),
        **({} if choice.score is None else {"score": choice.score}),
    }


def _call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _scores(tokens: list[Token], offset: int) -> Json:
    rows = lazily(_logits, tokens, 1) if tokens[0].logits else None
    return {"logprobs": _completion_logprobs(tokens, offset), **_filled(logits=rows)}


def _logits(token: Token) -> list[float]:
    return array("f", token.logits or b"").tolist()


def _completion_logprobs(tokens: list[Token], offset: int) -> Json | None:
    if tokens[0].logprob is None:
        return None
    offsets = itertools.accumulate(map(_characters, tokens), initial=offset)
    return {
        "tokens": lazily(_spelled, tokens, TOKENS_PER_RUN),
        "token_logprobs": lazily(lambda token: token.logprob, tokens, TOKENS_PER_RUN),
        "top_logprobs": lazily(_top_logprobs, tokens, RICH_TOKENS_PER_RUN),
        "text_offset": lazily(lambda _: next(offsets), tokens, TOKENS_PER_RUN),
    }


def _top_logprobs(token: Token) -> Json:
    return {_spelled(other): other.logprob for other in token.alternatives or []}


def _chat_logprobs(tokens: list[Token]) -> Json | None:
    def entry(token: Token) -> Json:
        return {"token": _spelled(token), "logprob": token.logprob, "bytes": list(token.data)}

    def rich_entry(token: Token) -> Json:
        return {**entry(token), "top_logprobs": [*map(entry, token.alternatives or [])]}

    if tokens[0].logprob is None:
        return None
    return {"content": lazily(rich_entry, tokens, RICH_TOKENS_PER_RUN)}


def _spelled(token: Token) -> str:
    """With U+FFFD for parts of characters, two alternatives could get the same key."""
    return token.data.decode(errors="backslashreplace")


def _characters(token: Token) -> int:
    """How many begin in it."""
    return sum(byte & 0xC0 != 0x80 for byte in token.data)
