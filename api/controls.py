"""The decoding controls, with every default, range and refusal that needs no model."""

import msgspec

from api import limits
from api.checks import check_phrases, check_range
from api.errors import bad_input


class Controls(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    max_tokens: int | None = None
    """None is all that fits."""
    min_tokens: int = 0
    stop: list[str] = []

    seed: list[int] = []
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def check(self) -> None:
        check_range("max_tokens", self.max_tokens, 1)
        check_range("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise bad_input("min_tokens", "`min_tokens` cannot be above `max_tokens`.")
        check_phrases("stop", self.stop, limits.STOPS, limits.STOP_CHARACTERS)
        if len(self.seed) > 1:
            raise bad_input("seed", "Give one `seed`.")
        for seed in self.seed:
            check_range("seed", seed, 0, 2**64 - 1)
        check_range("temperature", self.temperature, 0)
        check_range("top_k", self.top_k, -1)
        check_range("top_p", self.top_p, 0, 1)
        check_range("min_p", self.min_p, 0, 1)
