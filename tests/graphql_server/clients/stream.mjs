// Usage: node stream.mjs URL CHAT_INPUT. Prints what each client read, and the error code it saw.
import { ApolloClient, HttpLink, InMemoryCache, gql } from "@apollo/client";
import { GraphQLWsLink } from "@apollo/client/link/subscriptions";
import { Client, fetchExchange, subscriptionExchange } from "@urql/core";
import { createClient as createSSEClient } from "graphql-sse";
import { createClient } from "graphql-ws";
import WebSocket from "ws";

const [url, input] = [process.argv[2], JSON.parse(process.argv[3])];
const CHAT = `subscription ($input: ChatInput!) {
  chat(input: $input) { offset delta finishReason }
}`;
const COUNT = "query ($input: TokenCountInput!) { tokenCount(input: $input) { totalTokens } }";

const socket = () => createClient({ url: url.replace("http", "ws"), webSocketImpl: WebSocket });

// Each is (query, variables, onResult) => a promise of the operation's end.
const plain = (client) => async (query, variables, onResult) => {
  for await (const result of client.iterate({ query, variables })) onResult(result);
};

const apollo = (link) => async (text, variables, onResult) => {
  const client = new ApolloClient({ link, cache: new InMemoryCache() });
  const options = { query: gql(text), variables, fetchPolicy: "no-cache" };
  if (text === COUNT) return onResult(await client.query(options));
  await new Promise((complete, error) => {
    const next = (result) => onResult({ data: result.data, errors: result.error?.errors });
    client.subscribe(options).subscribe({ next, error, complete });
  });
};

const urql = (options) => async (query, variables, onResult) => {
  const client = new Client({ url, ...options });
  if (query === COUNT) return onResult(await client.query(query, variables));
  await new Promise((resolve, reject) => {
    client.subscription(query, variables).subscribe(({ data, error, hasNext }) => {
      if (error?.networkError) reject(error);
      onResult({ data, errors: error?.graphQLErrors });
      if (!hasNext) resolve();
    });
  });
};

const overSocket = (client) =>
  subscriptionExchange({
    forwardSubscription: (request) => ({
      subscribe: (sink) => ({ unsubscribe: client.subscribe(request, sink) }),
    }),
  });

const clients = {
  "graphql-ws": plain(socket()),
  "graphql-sse": plain(createSSEClient({ url })),
  "Apollo, WebSocket": apollo(new GraphQLWsLink(socket())),
  "Apollo, multipart": apollo(new HttpLink({ uri: url })),
  "urql, WebSocket": urql({ exchanges: [overSocket(socket()), fetchExchange] }),
  "urql, SSE": urql({ exchanges: [fetchExchange], fetchSubscriptions: true }),
};

const report = {};
for (const [name, run] of Object.entries(clients)) {
  const seen = (report[name] = { text: "", chunks: 0 });
  await run(CHAT, { input }, ({ data: { chat } }) => {
    seen.text = seen.text.slice(0, chat.offset) + chat.delta;
    seen.finishReason = chat.finishReason;
    seen.chunks += 1;
  });
  await run(CHAT, { input: { ...input, maxTokens: 100000 } }, ({ errors }) => {
    seen.code ??= errors?.[0].extensions.code;
  });
  await run(COUNT, { input: { messages: input.messages } }, ({ data }) => {
    seen.promptTokens = data.tokenCount.totalTokens;
  });
}
console.log(JSON.stringify(report));
