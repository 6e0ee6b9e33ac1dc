// The connection to the app's schema.

import { createClient } from "graphql-ws";

const { VITE_TORCHBERRY_URL, VITE_TOKEN_URL } = import.meta.env;
const [PING_MS, REFUSED] = [5000, 4403];
let deadline: number | undefined;

export const socket = createClient({
  url: VITE_TORCHBERRY_URL ?? "ws://127.0.0.1:8000/app/graphql",
  connectionParams: async () =>
    VITE_TOKEN_URL ? { authorization: `Bearer ${await (await fetch(VITE_TOKEN_URL)).text()}` } : {},
  retryAttempts: 6,
  shouldRetry: (event) => (event as CloseEvent).code !== REFUSED,
  // A link can go silent without closing. Ending it makes the client connect again.
  keepAlive: PING_MS,
  on: {
    ping: (received) => received || (deadline = setTimeout(() => socket.terminate(), PING_MS)),
    pong: () => clearTimeout(deadline),
    closed: () => clearTimeout(deadline),
  },
});
