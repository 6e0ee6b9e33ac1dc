"""The types of `embed` and `rerank`."""

import strawberry

from torchberry.api.requests import Embed, Rerank
from torchberry.graphql_server.inputs import given, optional
from torchberry.graphql_server.results import UsageType, field

TRUNCATE = "Cut a text that is too long, instead of refusing it."


@strawberry.input(description="Texts to turn into vectors.")
class EmbedInput:
    model: str | None = optional("Default: the first embedding model.")
    texts: list[str] = strawberry.field(description="Up to 2,048.")
    truncate: bool | None = optional(TRUNCATE)

    def to_request(self) -> Embed:
        return Embed(**given(self, "model", "texts", "truncate"))


@strawberry.input(description="Documents to put in order, by how well each answers a query.")
class RerankInput:
    model: str | None = optional("Default: the first reranking model.")
    query: str = strawberry.field(description="What is being looked for.")
    documents: list[str] = strawberry.field(description="Up to 2,048.")
    top_n: int | None = optional("Return only so many of the best. Default: all.")
    truncate: bool | None = optional(TRUNCATE)

    def to_request(self) -> Rerank:
        return Rerank(**given(self, "model", "query", "documents", "top_n", "truncate"))


@strawberry.type(description="The vectors of some texts.")
class Embeddings:
    model: str = field("The name of the model that made them.")
    vectors: list[list[float]] = field("One for each text, in order.")
    usage: UsageType = field("The texts' tokens are its `promptTokens`.")


@strawberry.type(description="One document's score.")
class Ranking:
    index: int = field("Its place in `documents`.")
    score: float = field("Higher is better. The scale is the model's own.")
