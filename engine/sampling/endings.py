"""When a token ends its choice. Stop texts are `engine.text.output`'s."""

from torchberry.api.events import FinishReason


class Endings:
    def __init__(
        self, least: int, most: int, end_tokens: list[int], stop_tokens: list[list[int]]
    ) -> None:
        self.least = least
        self.most = most
        self.end_tokens = frozenset(end_tokens)
        self._stops = {tuple(sequence) for sequence in stop_tokens}
        self._stop_lengths = {len(sequence) for sequence in stop_tokens}

    def reason(self, output: list[int], may_stop: bool = True) -> FinishReason | None:
        if output[-1] in self.end_tokens:
            return FinishReason.STOP
        for length in self._stop_lengths:
            if may_stop and len(output) >= self.least and tuple(output[-length:]) in self._stops:
                return FinishReason.STOP
        return FinishReason.LENGTH if len(output) == self.most else None
