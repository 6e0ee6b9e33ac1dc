"""Parses and validates a document within stated limits, and remembers the short ones."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from graphql import DocumentNode, GraphQLError, GraphQLSchema, parse, specified_rules, validate
from strawberry.extensions import MaxAliasesLimiter, SchemaExtension
from strawberry.types.graphql import OperationType

MOST_LEXICAL_TOKENS = 10_000
MOST_ALIASES = 15
MOST_REMEMBERED, REMEMBERED_CHARACTERS = 256, 8192
RULES = (*specified_rules, *MaxAliasesLimiter(MOST_ALIASES).validation_rules)

Checked = tuple[DocumentNode, list[GraphQLError]]


def _check(schema: GraphQLSchema, query: str) -> Checked:
    document = parse(query, max_tokens=MOST_LEXICAL_TOKENS)
    try:
        return document, validate(schema, document, RULES, max_errors=10)
    except RecursionError:
        return document, [GraphQLError("The document is nested too deeply.")]


_remembered: dict[str, Checked] = {}


async def _checked(schema: GraphQLSchema, query: str) -> Checked:
    # On a thread, since a document can take a second, in which other clients' streams must flow.
    checked = _remembered.pop(query, None) or await asyncio.to_thread(_check, schema, query)
    if len(query) <= REMEMBERED_CHARACTERS:
        _remembered[query] = checked
    if len(_remembered) > MOST_REMEMBERED:
        del _remembered[next(iter(_remembered))]
    return checked


class CheckedDocument(SchemaExtension):
    async def on_parse(self) -> AsyncIterator[None]:
        context = self.execution_context
        # An error raised here would escape a stream. Strawberry parses again, and reports it.
        context.parse_options["max_tokens"] = MOST_LEXICAL_TOKENS
        with contextlib.suppress(GraphQLError, RecursionError):
            checked = await _checked(context.schema._schema, context.query or "")
            context.graphql_document, self._errors = checked
        yield

    def on_validate(self) -> Iterator[None]:
        context = self.execution_context
        context.pre_execution_errors = list(self._errors)
        if context.operation_type is OperationType.SUBSCRIPTION and context.context.http_method:
            context.pre_execution_errors.append(GraphQLError("Subscribe over a WebSocket."))
        yield
