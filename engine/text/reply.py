"""Sorts a reply's bytes into reasoning, text and tool calls, wherever its tokens happen to end."""

import codecs
import enum
import re
from dataclasses import dataclass, field

from torchberry.api.events import CallPart

GAP = b"\n\n"
"""What follows reasoning when a grammar binds the answer, which may itself open with a space."""
HEAD = (
    rb'[\s\[]*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"]*)"\s*,'
    rb'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
TAIL = rb'\s*(?:,\s*"id"\s*:\s*"[^"]*"\s*)?\}'
Decoder = codecs.getincrementaldecoder("utf-8")


class Phase(enum.Enum):
    START = enum.auto()
    """It may yet think."""
    THINKING = enum.auto()
    GAP = enum.auto()
    SPACE = enum.auto()
    """White space after reasoning or a call, which belongs to neither them nor the text."""
    OPENING = enum.auto()
    """The answer has nothing yet."""
    TEXT = enum.auto()
    HEAD = enum.auto()
    ARGUMENTS = enum.auto()
    TAIL = enum.auto()


@dataclass(frozen=True)
class ReplyForm:
    """What one request's replies may hold. Markers are spelled as `Tokenizer.marker` does."""

    first: Phase
    after_thinking: Phase
    think_opener: bytes
    think_closer: bytes
    call_openers: list[bytes]
    late_openers: list[bytes]
    """Those that also count after some text."""
    head: re.Pattern[bytes]
    tail: re.Pattern[bytes]
    names: frozenset[str]
    plain: dict[bytes, bytes]
    """What a marker's own token adds to a text, where it marks nothing."""
    forced: bool
    """No grammar holds its calls, so what looked like one may turn out to be text."""


@dataclass
class Piece:
    text: bytes = b""
    reasoning: str = ""
    calls: list[CallPart] = field(default_factory=list)
    turns: list[tuple[Phase, bytes]] = field(default_factory=list)
    """Each phase entered, with the bytes that were there for it."""


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self.phase = form.first
        self.pending = b""
        self._form = form
        self._decoder = Decoder(errors="replace")
        self._has_reasoned = False
        self._calls = self._depth = 0
        self._in_string = self._escaped = False

    @property
    def in_text(self) -> bool:
        return self.phase in (Phase.START, Phase.OPENING, Phase.TEXT)

    def awaited(self) -> dict[bytes, Phase]:
        """The markers that would count now, and where each leads."""
        form = self._form
        if self.phase is Phase.THINKING:
            return {form.think_closer: form.after_thinking}
        if self.phase is Phase.TEXT:
            return dict.fromkeys(form.late_openers, Phase.HEAD)
        if self.phase not in (Phase.START, Phase.SPACE, Phase.OPENING):
            return {}
        thinking = {form.think_opener: Phase.THINKING} if self.phase is Phase.START else {}
        return thinking | dict.fromkeys(form.call_openers, Phase.HEAD)

    def read(self, data: bytes) -> Piece:
        self.pending += data
        piece = Piece()
        while (phase := self._advance(piece)) is not None:
            self.phase = phase
            piece.turns.append((phase, self.pending))
        return piece

    def finish(self, piece: Piece) -> None:
        """Lets out what was held back as the possible beginning of a marker."""
        if self.phase is Phase.THINKING:
            piece.reasoning += self._decoder.decode(self._take(len(self.pending)), True).rstrip()
        elif self.in_text or (self._form.forced and self.phase in (Phase.HEAD, Phase.TAIL)):
            piece.text += self._take(len(self.pending))

    def _advance(self, piece: Piece) -> Phase | None:
        """Uses what it can of the pending bytes. Returns the next phase, if this one is over."""
        match self.phase:
            case Phase.START | Phase.OPENING:
                return self._open()
            case Phase.THINKING:
                return self._think(piece)
            case Phase.GAP if len(self.pending) >= len(GAP):
                self._take(len(GAP))
                return Phase.OPENING
            case Phase.SPACE:
                self.pending = self.pending.lstrip()
                return Phase.OPENING if self.pending else None
            case Phase.TEXT:
                end, found = _find(self.pending, self._form.late_openers)
                piece.text += self._take(end)
                return Phase.HEAD if found else None
            case Phase.HEAD if head := self._form.head.match(self.pending):
                return self._begin_call(head, piece)
            case Phase.ARGUMENTS:
                return self._argue(piece)
            case Phase.TAIL if tail := self._form.tail.match(self.pending):
                return Phase.HEAD if self._take(tail.end()).endswith(b",") else Phase.SPACE
        return None

    def _open(self) -> Phase | None:
        begun, awaited = self.pending.lstrip(), self.awaited()
        for marker, phase in awaited.items():
            if begun.startswith(marker):
                self.pending = begun[len(marker) :] if phase is Phase.THINKING else begun
                return phase
        return None if any(marker.startswith(begun) for marker in awaited) else Phase.TEXT

    def _think(self, piece: Piece) -> Phase | None:
        if not self._has_reasoned:
            self.pending = self.pending.lstrip()
        end, found = _find(self.pending, [self._form.think_closer])
        rest = self.pending[end + len(self._form.think_closer) :]
        thought = self._take(len(self.pending[:end].rstrip()))
        self._has_reasoned |= bool(thought)
        piece.reasoning += self._decoder.decode(thought, found)
        if not found:
            return None
        self.pending = rest
        return self._form.after_thinking

    def _begin_call(self, head: re.Match[bytes], piece: Piece) -> Phase:
        written, name = self._take(head.end()), head[1].decode(errors="replace")
        if name not in self._form.names:
            piece.text += written
            return Phase.TEXT
        piece.calls.append(CallPart(self._calls, name, ""))
        self._calls += 1
        return Phase.ARGUMENTS

    def _argue(self, piece: Piece) -> Phase | None:
        end = 0
        for byte in self.pending:
            end += 1
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = byte == ord("\\"), byte != ord('"')
            else:
                self._in_string = byte == ord('"')
                self._depth += (byte == ord("{")) - (byte == ord("}"))
                if not self._depth:
                    break
        if arguments := self._decoder.decode(self._take(end)):
            piece.calls.append(CallPart(self._calls - 1, None, arguments))
        return None if self._depth else Phase.TAIL

    def _take(self, count: int) -> bytes:
        taken, self.pending = self.pending[:count], self.pending[count:]
        for marker, data in self._form.plain.items():
            taken = taken.replace(marker, data)
        return taken


def _find(data: bytes, markers: list[bytes]) -> tuple[int, bool]:
    """Where the first marker starts, or else may be starting; and whether it is whole."""
    if whole := [start for marker in markers if (start := data.find(marker)) >= 0]:
        return min(whole), True
    first = max(0, len(data) - max(map(len, markers), default=0))
    starts = (i for i in range(first, len(data)) if any(m.startswith(data[i:]) for m in markers))
    return next(starts, len(data)), False
