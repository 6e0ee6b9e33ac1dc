"""Parses and validates a document within stated limits, and remembers the short ones."""

import contextlib
import functools
from collections.abc import Iterator

from graphql import DocumentNode, GraphQLError, GraphQLSchema, parse, specified_rules, validate
from strawberry.extensions import MaxAliasesLimiter, SchemaExtension
from strawberry.types.graphql import OperationType

MOST_LEXICAL_TOKENS = 10_000
MOST_ALIASES = 15
CACHED_CHARACTERS = 8192
RULES = (*specified_rules, *MaxAliasesLimiter(MOST_ALIASES).validation_rules)


def _check(schema: GraphQLSchema, query: str) -> tuple[DocumentNode, list[GraphQLError]]:
    document = parse(query, max_tokens=MOST_LEXICAL_TOKENS)
    try:
        return document, validate(schema, document, RULES, max_errors=10)
    except RecursionError:
        return document, [GraphQLError("The document is nested too deeply.")]


_check_cached = functools.lru_cache(maxsize=256)(_check)


class CheckedDocument(SchemaExtension):
    def on_parse(self) -> Iterator[None]:
        context = self.execution_context
        query = context.query or ""
        check = _check_cached if len(query) <= CACHED_CHARACTERS else _check
        # An error raised here would escape a stream. Strawberry parses again, and reports it.
        context.parse_options["max_tokens"] = MOST_LEXICAL_TOKENS
        with contextlib.suppress(GraphQLError, RecursionError):
            context.graphql_document, self._errors = check(context.schema._schema, query)
        yield

    def on_validate(self) -> Iterator[None]:
        context = self.execution_context
        context.pre_execution_errors = list(self._errors)
        if context.operation_type is OperationType.SUBSCRIPTION and context.context.http_method:
            context.pre_execution_errors.append(GraphQLError("Subscribe over a WebSocket."))
        yield
