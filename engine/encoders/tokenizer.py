"""An encoder's tokenizer. A query is read once, however many documents it is paired with."""

import itertools
from typing import Any

from tokenizers import normalizers

from torchberry.engine.encoders.networks import Text
from torchberry.engine.text.tokenizer import Tokenizer


class EncoderTokenizer(Tokenizer):
    def __init__(self, pretrained: Any, parts: int, max_length: int, lowercases: bool) -> None:
        """`parts` is 1 for single texts, and 2 for pairs."""
        super().__init__(pretrained)
        backend, self.max_length = self._backend, max_length
        if lowercases:
            steps = filter(None, (normalizers.Lowercase(), backend.normalizer))
            backend.normalizer = normalizers.Sequence(list(steps))
        self._keeps_end = pretrained.truncation_side == "left"
        sample = backend.encode(*"a" * parts)
        tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
        self._template = [
            (part, type, [id for *_, id in run] if part is None else [])
            for (part, type), run in itertools.groupby(tokens, lambda token: token[:2])
        ]
        """Runs of the tokens that it adds, and the places of the parts between them."""
        self.added = sum(len(ids) for *_, ids in self._template)

    def encode_parts(self, texts: list[str]) -> list[list[int]]:
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in encodings]

    def join(self, *parts: list[int]) -> Text:
        """If they are too long, the longer part is cut first."""
        lengths = _kept_lengths([*map(len, parts)], self.max_length - self.added)
        text = Text([], [])
        for part, type, ids in self._template:
            if part is not None:
                start = len(parts[part]) - lengths[part] if self._keeps_end else 0
                ids = parts[part][start : start + lengths[part]]
            text.ids.extend(ids)
            text.types.extend([type] * len(ids))
        return text


def _kept_lengths(lengths: list[int], room: int) -> list[int]:
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [shorter, longer] if lengths[0] <= lengths[1] else [longer, shorter]
