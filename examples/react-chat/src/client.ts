// The connection to torchberry, and a typed way to run an operation over it.

import { createClient } from "graphql-ws";
import type { TypedDocumentString } from "./gql/graphql";

const PING_MS = 5000;
let latePong: number | undefined;

const client = createClient({
  url: import.meta.env.VITE_TORCHBERRY_URL ?? "ws://127.0.0.1:8000/graphql",
  retryAttempts: Infinity,
  retryWait: () => new Promise((resolve) => setTimeout(resolve, 1000)),
  shouldRetry: () => true,
  // A link can go silent without closing. Ending it makes the client connect again.
  keepAlive: PING_MS,
  on: {
    ping: (received) => {
      if (!received) latePong = setTimeout(() => client.terminate(), PING_MS);
    },
    pong: () => clearTimeout(latePong),
    closed: () => clearTimeout(latePong),
  },
});

/** Gives the function that unsubscribes. */
export function run<Data, Variables extends Record<string, unknown>>(
  document: TypedDocumentString<Data, Variables>,
  variables: Variables,
  onData: (data: Data) => void,
  onError: (message: string) => void,
): () => void {
  return client.subscribe<Data>(
    { query: document.toString(), variables },
    {
      next: ({ data, errors }) => (errors ? onError(errors[0].message) : data && onData(data)),
      error: (error) => onError(Array.isArray(error) ? error[0].message : "The connection failed."),
      complete: () => {},
    },
  );
}
