"""Turns messages into a prompt by the model's template, keeping the users' text as text."""

import json
import re
import secrets
from typing import Any

from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from api.errors import bad_input
from api.requests import Message
from engine.text.tokenizer import encode

FIRST_SURROGATE = 0xD800


class ChatTemplate:
    """Only a control token that the template itself writes becomes that token.

    While the template runs, each character of a message that could open a control token hides as a
    lone surrogate, which no valid request holds. The control tokens in the result are then the
    template's own. They are respelled as secret aliases, and the whole is encoded by a tokenizer
    that knows them by those aliases alone.
    """

    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        source = str(pretrained.chat_template)
        backend: Backend = pretrained.backend_tokenizer
        controls = {
            id: token
            for id, token in backend.get_added_tokens_decoder().items()
            if token.special or (token.content.strip() and token.content in source)
        }
        description = json.loads(backend.to_str())
        for added in description["added_tokens"]:
            added["special"] = added["id"] in controls
        self._backend = Backend.from_str(json.dumps(description))
        self._backend.encode_special_tokens = True  # which means: as ordinary text

        secret = secrets.token_hex(16)
        self._aliases = {token.content: f"<{secret}:{id}>" for id, token in controls.items()}
        self._backend.add_tokens(
            [
                AddedToken(
                    self._aliases[token.content],
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for token in controls.values()
            ]
        )
        self._real_ids = {
            self._backend.token_to_id(self._aliases[token.content]): id
            for id, token in controls.items()
        }
        spellings = sorted(self._aliases, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        openers = {ord(spelling[0]) for spelling in spellings}
        self._hide = {opener: FIRST_SURROGATE + rank for rank, opener in enumerate(openers)}
        self._show = {hidden: opener for opener, hidden in self._hide.items()}

    def encode(self, messages: list[Message]) -> list[int]:
        conversation = [self._hidden(message) for message in messages]
        try:
            text = self._pretrained.apply_chat_template(
                conversation, add_generation_prompt=True, tokenize=False
            )
        except Exception as problem:  # a template is a program, and may raise anything
            reason = str(problem).translate(self._show)[:500]
            message = f"The model's chat template refuses these messages: {reason}"
            raise bad_input("messages", message) from None
        text = self._control.sub(lambda match: self._aliases[match[0]], text).translate(self._show)
        ids = encode(self._backend, text, add_special_tokens=False)
        return [self._real_ids.get(id, id) for id in ids]

    def _hidden(self, message: Message) -> dict[str, str]:
        texts = {"content": message.content, "name": message.name}
        return {"role": message.role.value} | {
            key: text.translate(self._hide) for key, text in texts.items() if text is not None
        }
