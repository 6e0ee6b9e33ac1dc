// Composes the app with another subgraph, and prints what Apollo's gateway answers to a query.

import { composeServices } from "@apollo/composition";
import { ApolloGateway, LocalGraphQLDataSource, RemoteGraphQLDataSource } from "@apollo/gateway";
import { ApolloServer } from "@apollo/server";
import { buildSubgraphSchema } from "@apollo/subgraph";
import { parse } from "graphql";

const [url, token, query] = process.argv.slice(2);
const authorization = `Bearer ${token}`;

const reply = await fetch(url, {
  method: "POST",
  headers: { authorization, "content-type": "application/json" },
  body: JSON.stringify({ query: "{ _service { sdl } }" }),
});
const app = parse((await reply.json()).data._service.sdl);
const shop = parse(`
  extend schema @link(url: "https://specs.apollo.dev/federation/v2.3", import: ["@key"])
  enum Role { ADMIN MEMBER }
  type User @key(fields: "id") { id: ID!, role: Role! }
  type Query { health: String!, users(role: Role): [User!]! }
`);

const { errors, supergraphSdl } = composeServices([
  { name: "app", url, typeDefs: app },
  { name: "shop", url: "local", typeDefs: shop },
]);
if (errors) throw new AggregateError(errors);

const resolvers = { Query: { health: () => "fine", users: () => [{ id: 1, role: "ADMIN" }] } };
const buildService = ({ name }) =>
  name === "shop"
    ? new LocalGraphQLDataSource(buildSubgraphSchema([{ typeDefs: shop, resolvers }]))
    : new RemoteGraphQLDataSource({
        url,
        fetcher: fetch,
        willSendRequest: ({ request }) => request.http.headers.set("authorization", authorization),
      });
const server = new ApolloServer({ gateway: new ApolloGateway({ supergraphSdl, buildService }) });
console.log(JSON.stringify((await server.executeOperation({ query })).body.singleResult));
await server.stop();
