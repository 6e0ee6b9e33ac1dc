"""Takes lists of numbers round graphql-core's coercion, which spends microseconds on each number.

A list that is plainly right is set aside, and put into the coerced input afterwards. Any other
stays, for graphql-core to mend or to refuse in its own words.

End to end, it takes a sixth off the first token's time for a soft prompt.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Annotated, Any, NamedTuple

import msgspec
from graphql import (
    GRAPHQL_MAX_INT,
    GRAPHQL_MIN_INT,
    GraphQLError,
    GraphQLInputObjectType,
    GraphQLList,
    OperationDefinitionNode,
    get_nullable_type,
    type_from_ast,
)
from graphql.execution import Executor

from torchberry.graphql_server.schema import executable

MIN_LENGTH = 16
_RIGHT = {
    "Int!": list[Annotated[int, msgspec.Meta(ge=GRAPHQL_MIN_INT, le=GRAPHQL_MAX_INT)]],
    # Past 2^53, graphql-core refuses an integer that a float cannot hold.
    "Float!": list[Annotated[float, msgspec.Meta(gt=-(2**53), lt=2**53)]],
}

Built = Executor[Any] | list[GraphQLError]
_Path = tuple[str | int, ...]


class _Found(NamedTuple):
    path: _Path
    place: list[Any]
    given: list[Any]
    coerced: list[Any]


def build_executor(
    build: Callable[[], Built], operation: OperationDefinitionNode | None, variables: dict[str, Any]
) -> Built:
    """`build` coerces these very variables, which may be changed."""
    taken: list[_Found] = []
    for definition in (operation and operation.variable_definitions) or ():
        name, type_ = definition.variable.name.value, type_from_ast(executable, definition.type)
        taken += _right_lists(variables.get(name), type_, (name,))
    for each in taken:
        each.place.clear()
    built = build()
    for each in taken:
        if isinstance(built, list):
            each.place[:] = each.given
        else:
            place: Any = functools.reduce(_part, each.path, built.variable_values.coerced)
            place[:] = each.coerced
    # A refusal may quote the input, so it is made from the whole of it.
    return build() if taken and isinstance(built, list) else built


def _part(whole: Any, step: Any) -> Any:
    return whole[step] if isinstance(whole, list | dict) else getattr(whole, step)


def _right_lists(value: object, type_: Any, path: _Path) -> Iterator[_Found]:
    type_ = get_nullable_type(type_)
    if isinstance(type_, GraphQLInputObjectType) and isinstance(value, dict):
        for name, part in value.items():
            if isinstance(part, list | dict) and (field := type_.fields.get(name)):
                yield from _right_lists(part, field.type, (*path, field.out_name or name))
    elif isinstance(type_, GraphQLList) and isinstance(value, list):
        if (right := _RIGHT.get(str(type_.of_type))) is None:
            for index, part in enumerate(value):
                yield from _right_lists(part, type_.of_type, (*path, index))
        elif len(value) >= MIN_LENGTH:
            with contextlib.suppress(msgspec.ValidationError):
                yield _Found(path, value, value[:], msgspec.convert(value, right))
