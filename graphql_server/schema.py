"""The executable schema."""

import strawberry
from graphql import GraphQLError
from strawberry.schema.config import StrawberryConfig
from strawberry.types import ExecutionContext

from graphql_server.documents import CheckedDocument
from graphql_server.errors import give_code
from graphql_server.operations import Query, Subscription
from graphql_server.scalars import SCALARS


class Schema(strawberry.Schema):
    def process_errors(
        self, errors: list[GraphQLError], execution_context: ExecutionContext | None = None
    ) -> None:
        """Strawberry's own would log each error, and with it the query and its prompt."""
        for error in errors:
            give_code(error)


schema = Schema(
    query=Query,
    subscription=Subscription,
    extensions=[CheckedDocument],
    config=StrawberryConfig(scalar_map=SCALARS),
)
