"""`/graphql` on every transport, and the playground."""

from starlette.routing import BaseRoute, Route, WebSocketRoute

from torchberry.gateway.gateway import Gateway
from torchberry.graphql_server.operations import Context
from torchberry.graphql_server.over_http import OverHTTP
from torchberry.graphql_server.over_websocket import OverWebSocket
from torchberry.graphql_server.pages import playground_routes


def graphql_routes(gateway: Gateway) -> list[BaseRoute]:
    context = Context(gateway)
    return [
        Route("/graphql", OverHTTP(context), methods=["GET", "POST"]),
        WebSocketRoute("/graphql", OverWebSocket(context)),
        *playground_routes(),
    ]
