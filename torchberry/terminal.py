"""What the command says while it works."""

import contextlib
from collections.abc import Iterator

from rich.console import Console

from api.errors import ModelLoadError
from torchberry.problems import CommandError

console = Console(highlight=False, markup=False, soft_wrap=True)


@contextlib.contextmanager
def step(doing: str) -> Iterator[None]:
    with console.status(doing):
        if not console.is_terminal:
            console.print(doing)
        yield


@contextlib.contextmanager
def blaming(model: str, verb: str = "serve") -> Iterator[None]:
    try:
        yield
    except ModelLoadError as problem:
        raise CommandError(f"Cannot {verb} {model}: {str(problem).rstrip('.')}.") from None
