"""Turns a choice's bytes into text as they come, and finds its stop texts."""

import codecs


class Stops:
    def __init__(self, texts: list[str]) -> None:
        self._texts = texts
        self._beginnings = {text[:size] for text in texts for size in range(1, len(text))}

    def find(self, text: str, known: int) -> int | None:
        """Where the first match starts, of those that end past the first `known` characters."""
        starts = (text.find(stop, max(0, known - len(stop) + 1)) for stop in self._texts)
        return min((start for start in starts if start >= 0), default=None)

    def safe_length(self, text: str) -> int:
        """How much of the text cannot be the beginning of a stop."""
        starts = range(len(text) if self._beginnings else 0)
        return next((start for start in starts if text[start:] in self._beginnings), len(text))


class OutputText:
    """Lets out only whole characters that no stop can take back."""

    def __init__(self, stops: Stops) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.held = ""

    def add(self, data: bytes, may_stop: bool, is_last: bool) -> tuple[str, bool]:
        """Returns the text to send, and whether a stop has ended it."""
        text = self.held + self._decoder.decode(data, is_last)
        cut = self._stops.find(text, len(self.held)) if may_stop else None
        if cut is not None:
            self.held = ""
            return text[:cut], True
        safe = len(text) if is_last else self._stops.safe_length(text)
        self.held = text[safe:]
        return text[:safe], False
