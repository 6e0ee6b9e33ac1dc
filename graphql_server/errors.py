"""Gives every GraphQL error its code, in the schema's spelling, and hides what is internal."""

import re

from graphql import GraphQLError
from strawberry.exceptions import MissingQueryError
from strawberry.schema.exceptions import CannotGetOperationTypeError, InvalidOperationTypeError
from strawberry.utils.str_converters import to_camel_case

from api.errors import ErrorCode, as_failure

MESSAGE_CHARACTERS = 600
QUOTED_FIELD = re.compile(r"`[a-z_.]+`")
VARIABLE_PATH = re.compile(r"Variable '\$\w+' has invalid value at \.?(\w+)")
UNUSABLE_DOCUMENT = (CannotGetOperationTypeError, InvalidOperationTypeError, MissingQueryError)


class InvalidValue(ValueError):
    """A scalar's refusal of a client's value."""


def give_code(error: GraphQLError) -> None:
    if error.extensions and "code" in error.extensions:
        return
    cause: Exception | None = error
    while isinstance(cause, GraphQLError):
        cause = cause.original_error
    if isinstance(cause, RecursionError) and not error.path:
        cause, error.message = None, "The document is nested too deeply."
    if isinstance(cause, (InvalidValue, *UNUSABLE_DOCUMENT)) or not (cause or error.path):
        error.extensions = {"code": ErrorCode.BAD_USER_INPUT.value}
        if path := VARIABLE_PATH.match(error.message):
            error.extensions["field"] = path[1]
        error.message = error.message[:MESSAGE_CHARACTERS]
        return
    failure = as_failure(cause or error)
    error.message = QUOTED_FIELD.sub(lambda name: to_camel_case(name[0]), failure.message)
    error.extensions = {"code": failure.code.value}
    if failure.field:
        error.extensions["field"] = to_camel_case(failure.field.partition(".")[0])
    error.extensions |= {to_camel_case(name): value for name, value in failure.details.items()}
