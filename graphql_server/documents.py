"""Parses and validates a document within stated limits, and remembers the short ones."""

import functools
from collections.abc import Iterator

from graphql import DocumentNode, GraphQLError, GraphQLSchema, parse, specified_rules, validate
from strawberry.extensions import MaxAliasesLimiter, SchemaExtension

MOST_LEXICAL_TOKENS = 10_000
MOST_ALIASES = 15
CACHED_CHARACTERS = 8192
RULES = (*specified_rules, *MaxAliasesLimiter(MOST_ALIASES).validation_rules)


def _check(schema: GraphQLSchema, query: str) -> tuple[DocumentNode, list[GraphQLError]]:
    try:
        document = parse(query, max_tokens=MOST_LEXICAL_TOKENS)
        return document, validate(schema, document, RULES, max_errors=10)
    except GraphQLError as problem:
        # As a plain error it fails one operation; a syntax error would close the whole WebSocket.
        refusal = GraphQLError(problem.message, source=problem.source, positions=problem.positions)
    except RecursionError:
        refusal = GraphQLError("The document is nested too deeply.")
    return parse("{ __typename }"), [refusal]


_check_cached = functools.lru_cache(maxsize=256)(_check)


class CheckedDocument(SchemaExtension):
    def on_parse(self) -> Iterator[None]:
        context = self.execution_context
        query = context.query or ""
        check = _check_cached if len(query) <= CACHED_CHARACTERS else _check
        context.graphql_document, self._errors = check(context.schema._schema, query)
        yield

    def on_validate(self) -> Iterator[None]:
        self.execution_context.pre_execution_errors = list(self._errors)
        yield
