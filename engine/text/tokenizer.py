"""A model's tokenizer: from text to ids, and from ids to bytes."""

import re
from typing import Any

from tokenizers import Tokenizer as Backend
from tokenizers import decoders

from torchberry.engine.text.syntax import MARKERS

BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
CONTROL = b"\xff"
"""No text holds this byte. It sets a control token apart from its spelling, for llguidance too."""


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 up."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(256 + rank): byte for rank, byte in enumerate(others)
    }


ALPHABET = _byte_level_alphabet()


def encode(backend: Backend, text: str, add_special_tokens: bool) -> list[int]:
    # Unlike `encode`, the batch form lets go of the GIL, so the engine runs on meanwhile.
    encodings = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    ids: list[int] = encodings[0].ids
    return ids


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        """Takes what transformers' `AutoTokenizer` loads."""
        self._backend: Backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self._data: dict[int, bytes] = {}
        self.size: int = max(self._backend.get_vocab().values()) + 1
        self.special = {id: token.content for id, token in self._added.items() if token.special}
        """With their spellings. They add no text to an output."""
        self.marker_tokens: dict[int, bytes] = {
            id: CONTROL + token.content.encode()
            for id, token in self._added.items()
            if token.content in MARKERS
        }
        self.drops_first_space = self._decode_pieces("▁a") == "a"
        """SentencePiece opens a text with a space of its own, which decoding takes off again."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return encode(self._backend, text, add_special_tokens)

    def decode(self, ids: list[int]) -> str:
        texts: list[str] = self._backend.decode_batch([ids], skip_special_tokens=False)
        return texts[0]

    def marker(self, text: str) -> bytes:
        """A marker that has a token of its own is that token alone, and never its spelling."""
        own = CONTROL + text.encode()
        return own if own in self.marker_tokens.values() else text.encode()

    def data(self, id: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
        if id not in self._data:
            self._data[id] = self._spell(id)
        return self._data[id]

    def _spell(self, id: int) -> bytes:
        piece: str = self._backend.id_to_token(id) or ""
        if id not in self._added and isinstance(self._backend.decoder, decoders.ByteLevel):
            return bytes(ALPHABET[letter] for letter in piece)
        if byte := BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        if id in self._added:
            return piece.encode()
        return self._decode_pieces("a", piece)[1:].encode()

    def _decode_pieces(self, *pieces: str) -> str:
        decoder = self._backend.decoder
        return str(decoder.decode(list(pieces))) if decoder else " ".join(pieces)
