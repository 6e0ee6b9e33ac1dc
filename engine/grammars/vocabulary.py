"""A model's tokens as llguidance sees them, and masks over them."""

import bisect
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from torchberry.engine.sampling.host_ops import Mask
from torchberry.engine.text.tokenizer import CONTROL, Tokenizer


@dataclass
class _Description:
    tokens: list[bytes]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, data: bytes) -> list[int]:
        return [self.eos_token_id - 256 + byte for byte in data]


class Vocabulary:
    """llguidance gets one more token for each byte, so that any text can be fed to a grammar.

    Its end token is one more again: which real ones end a choice differs from request to request.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.size = size
        self._markers = {spelling: id for id, spelling in tokenizer.marker_tokens.items()}
        self._splitter = re.compile(b"(%s)" % (b"|".join(map(re.escape, self._markers)) or b"(?!)"))
        tokens = [
            tokenizer.marker_tokens.get(id)
            or (id not in tokenizer.special and tokenizer.data(id))
            or CONTROL + b"<%d>" % id
            for id in range(size)
        ]
        self._tokens = tokens
        self._in_order = sorted(range(size), key=tokens.__getitem__)
        has_bytes = b"\x80" in tokens
        self._characters = set("" if has_bytes else b" ".join(tokens).decode(errors="ignore"))
        self.everything = self.mask_of(range(size))
        self.spaced = self.mask_of(id for id, _ in self.beginning_with(b" "))
        spelled = [
            *tokens,
            *(bytes([byte]) for byte in range(255)),
            CONTROL + b"<>",
            CONTROL + b"<end>",
        ]
        wrapper = TokenizerWrapper(_Description(spelled, size + 256))
        self.for_llguidance = LLTokenizer(wrapper, slices=LLTokenizer.json_slices())

    def ids_of(self, data: bytes) -> list[int]:
        """For feeding a grammar, not a model."""
        ids = []
        for part in self._splitter.split(data):
            ids += [self._markers[part]] if part in self._markers else [self.size + b for b in part]
        return ids

    def beginning_with(self, prefix: bytes) -> list[tuple[int, bytes]]:
        """Each such token, and the rest of its bytes."""

        def beginning(id: int) -> bytes:
            return self._tokens[id][: len(prefix)]

        start = bisect.bisect_left(self._in_order, prefix, key=beginning)
        end = bisect.bisect_right(self._in_order, prefix, start, key=beginning)
        return [(id, self._tokens[id][len(prefix) :]) for id in self._in_order[start:end]]

    def can_spell(self, text: str) -> bool:
        return not self._characters or self._characters.issuperset(text)

    def mask_of(self, ids: Iterable[int]) -> Mask:
        chosen = np.zeros(self.size, np.bool_)
        chosen[[id for id in ids if id < self.size]] = True
        return np.packbits(chosen, bitorder="little")

    def real_part(self, bitmask: bytes) -> Mask:
        return np.frombuffer(bitmask, np.uint8, len(self.everything)) & self.everything
