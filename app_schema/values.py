"""The value that a model's JSON holds so far, as a client may see it. It only ever grows."""

from typing import Any

from torchberry.api.formats import partial_value
from torchberry.app_schema.grammar import TAG
from torchberry.app_schema.selection import Shape

_NOT_YET: Any = object()


def value_so_far(shape: Shape, text: str, is_whole: bool) -> Any:
    """A String grows. An ID, an enum, a number and an object's type appear once they are whole."""
    growing = partial_value(text, is_whole)
    if is_whole:
        return growing
    closed = partial_value(text, open_strings=False)
    value = _shown(shape, growing, _NOT_YET if closed is None else closed)
    return None if value is _NOT_YET else value


def _shown(shape: Shape, growing: Any, closed: Any) -> Any:
    """`closed` is the same value without a string that is still being written."""
    if growing is None or (growing == closed and not (shape.item or shape.variants)):
        return growing
    if shape.item:
        ends = [*closed, _NOT_YET]
        items = [_shown(shape.item, each, ends[index]) for index, each in enumerate(growing)]
        return [each for each in items if each is not _NOT_YET]
    if not shape.variants:
        return growing if shape.type.name == "String" else _NOT_YET
    for type_, fields in shape.variants.items():
        if not shape.is_tagged or closed.get(TAG) == type_.name:
            parts = {
                name: _shown(each, growing[name], closed.get(name, _NOT_YET))
                for name, each in fields.items()
                if name in growing
            }
            shown = {name: part for name, part in parts.items() if part not in (None, _NOT_YET)}
            return {TAG: type_.name} | shown
    return _NOT_YET
