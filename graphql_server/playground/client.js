// A GraphQL client: queries by POST, and each stream on a WebSocket of its own.

import { askForCredential, authorization } from "./credential.js";

export const HTTP_URL = new URL("../graphql", import.meta.url).href;
export const SOCKET_URL = HTTP_URL.replace("http", "ws");
const PING_MS = 4000;

export class ConnectionLost extends Error {
  message = "The server cannot be reached.";
}

export class Refusal extends Error {
  constructor(errors) {
    super(errors[0].message);
    this.errors = errors;
    this.code = errors[0].extensions?.code;
  }
}

/** Runs `attempt` again for as long as the server wants a credential and the user gives one. */
export async function signedIn(attempt) {
  for (;;) {
    try {
      return await attempt();
    } catch (error) {
      if (error.code !== "UNAUTHENTICATED") throw error;
      const reason = authorization().Authorization
        ? error.message
        : "Its operator can give you one.";
      if (!(await askForCredential(reason))) throw error;
    }
  }
}

export async function post(operation, signal) {
  let result;
  try {
    const headers = { "Content-Type": "application/json", ...authorization() };
    const body = JSON.stringify(operation);
    result = await (await fetch(HTTP_URL, { method: "POST", headers, body, signal })).json();
  } catch {
    throw new ConnectionLost();
  }
  if (result.errors) throw new Refusal(result.errors);
  return result.data;
}

/** Resolves when the stream is complete, or `signal` ends it. */
export function stream(operation, onData = () => {}, signal = new AbortController().signal) {
  if (signal.aborted) return Promise.resolve();
  const socket = new WebSocket(SOCKET_URL, "graphql-transport-ws");
  const send = (message) => socket.send(JSON.stringify(message));
  let heard = true;
  let pinging;
  return new Promise((resolve, reject) => {
    const refuse = (message, code) => reject(new Refusal([{ message, extensions: { code } }]));
    signal.onabort = () => resolve();
    // A link can go silent without closing, so a ping that gets no answer counts as a loss.
    pinging = setInterval(() => {
      if (!heard) reject(new ConnectionLost());
      else if (socket.readyState === WebSocket.OPEN) send({ type: "ping" });
      heard = false;
    }, PING_MS);
    socket.onopen = () => send({ type: "connection_init", payload: authorization() });
    socket.onclose = ({ code, reason }) => {
      if (code === 4403) refuse(reason.replace("UNAUTHENTICATED: ", ""), "UNAUTHENTICATED");
      else if (code === 1009) refuse("The request is too large.", "BAD_USER_INPUT");
      else if (code === 4400) refuse(reason, "BAD_USER_INPUT");
      else reject(new ConnectionLost());
    };
    socket.onmessage = (event) => {
      heard = true;
      const { type, payload } = JSON.parse(event.data);
      if (type === "connection_ack") send({ type: "subscribe", id: "1", payload: operation });
      else if (type === "error") reject(new Refusal(payload));
      else if (type === "next" && payload.errors) reject(new Refusal(payload.errors));
      else if (type === "next") onData(payload.data);
      else if (type === "complete") resolve();
    };
  }).finally(() => {
    clearInterval(pinging);
    socket.onmessage = null;
    socket.close();
  });
}
