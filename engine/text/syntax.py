"""The words in which a chat format is described.

One description gives the format's parser (`calls.py`), its grammar (`grammars/calls.py`), and its
spelling of earlier calls for a template that drops them (`spelling.py`).
"""

import enum
import itertools
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    gap: str = "\n\n"
    """What follows the closer, where the template does not show it."""
    answer_tags: tuple[str, ...] = ()
    """A pair that the model puts round the answer that follows."""


USUAL_THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]", gap=""),
    Thinking("<seed:think>", "</seed:think>"),
)


class Slot(enum.Enum):
    NAME = enum.auto()
    CALL_ID = enum.auto()
    """Nine letters or digits that the model makes up. They are dropped."""
    SPACE = " "
    LINE = "\n"
    """Either is a little white space, or none. They differ only in how we spell them."""


NAME, CALL_ID, SPACE, LINE = Slot


class Either:
    """We spell the first."""

    def __init__(self, *options: "Form") -> None:
        self.options = options


Form = str | Slot | Either | tuple["Form", ...]


@dataclass(frozen=True)
class JsonArguments:
    pass


@dataclass(frozen=True)
class LiteralArguments:
    """As Python writes them, `(city='Oslo', days=[1, 2])`, or with other punctuation."""

    opener: str = "("
    assign: str = "="
    closer: str = ")"
    quote: str | None = None
    """A marker in place of quotes. Nothing is then escaped, and no key at any depth is quoted."""
    sorts_keys: bool = False


@dataclass(frozen=True)
class TaggedArguments:
    """Each between tags: a string as it is, and any other value as JSON or Python writes it."""

    before_key: Form
    after_key: Form
    closer: Either
    padding: str = ""
    """What stands on both sides of a value, and is no part of it."""


Arguments = JsonArguments | LiteralArguments | TaggedArguments


@dataclass(frozen=True, kw_only=True, eq=False)
class ChatFormat:
    """A call is its head, arguments and tail. `begin`, `between` and `end` stand round calls."""

    name: str
    sign: str | None
    """A pattern that is found in what its templates write for tools and calls."""
    openers: tuple[str, ...]
    """What tells calls from text. `begin` and `head` start with one of them."""
    late_openers: tuple[str, ...] | None = None
    """Those that count after some text. None is all of them."""
    begin: Form = ()
    head: Form
    arguments: Arguments = field(default_factory=JsonArguments)
    tail: Form = ()
    between: Form | None = None
    """None where a turn has one call at most."""
    end: Form = ()
    thinking: tuple[Thinking, ...] = USUAL_THINKING
    """A model has the first of these that its template spells, if any."""
    bare: bool = False
    """A whole head opens a call too."""
    answer_headers: tuple[str, ...] = ()
    """If there are any, all text comes after one of them."""
    text_closer: str | None = None
    """It ends such a text, and another header follows."""
    end_token: str | None = None
    """It ends a turn of calls, where that is not the token that ends an answer."""
    short_ids: bool = False
    """Its templates refuse a call's id unless it is nine letters or digits."""


def spellings(form: Form, name: str = "") -> list[str]:
    """Each way through its options."""
    match form:
        case str():
            return [form]
        case Slot.NAME | Slot.CALL_ID:
            return [name if form is NAME else "a" * 9]
        case Slot():
            return [str(form.value)]
        case Either():
            return [text for option in form.options for text in spellings(option, name)]
    return [*map("".join, itertools.product(*(spellings(each, name) for each in form)))]


def json_head(arguments_key: str = "arguments") -> Form:
    """Of a call that is a JSON object, after its brace."""
    return ('"name": "', NAME, f'", "{arguments_key}":')
