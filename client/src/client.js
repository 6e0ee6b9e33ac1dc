// One endpoint of a server: its queries and streams, and answers followed through lost connections.

import { fold, isLive, operationOf } from "./answer.js";
import { failure, post, stream, whyUnreachable } from "./transport.js";

const FIRST_ATTEMPTS = 3;
const MAX_PAUSE_MS = 3000;
/** After this long with no reader, the server stops a generation by itself. */
const ABANDON_MS = 30000;

const wait = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class Client {
  #options;

  constructor(options) {
    this.#options = options;
    this.url = new URL(options.url, globalThis.location).href.replace(/^ws/, "http");
  }

  request(operation, signal) {
    return this.#signedIn((headers) => post(this.url, headers, operation, signal));
  }

  subscribe(operation, onData = () => {}, signal = undefined) {
    const Socket = this.#options.WebSocket ?? globalThis.WebSocket;
    return this.#signedIn((headers) => {
      if (!Socket)
        throw new TypeError("There is no WebSocket here. Give the client the one of ws.");
      return stream(Socket, this.url, headers, operation, onData, signal);
    });
  }

  follow(answer, onChange = () => {}) {
    const { cancelField = "cancelGeneration" } = this.#options;
    const selection = this.url.endsWith("/app/graphql") ? "" : "{ status }";
    const query = `mutation ($key: ID!) { ${cancelField}(key: $key) ${selection} }`;
    const cancel = () => this.subscribe({ query, variables: { key: answer.key } });
    return new Following(this, cancel, answer, onChange);
  }

  /** A token is often fetched over the same link that has just been lost. */
  async #credential() {
    const { credential } = this.#options;
    try {
      return (typeof credential === "function" ? await credential() : credential)?.trim();
    } catch (cause) {
      throw Object.assign(failure("UNREACHABLE", `There is no credential. ${cause}`), { cause });
    }
  }

  async #signedIn(attempt) {
    const { onUnauthenticated } = this.#options;
    for (;;) {
      const given = await this.#credential();
      try {
        return await attempt(given ? { Authorization: `Bearer ${given}` } : {});
      } catch (error) {
        if (error.code !== "UNAUTHENTICATED" || !(await onUnauthenticated?.(error))) throw error;
      }
    }
  }
}

class Following {
  #reading = new AbortController();
  #client;
  #cancel;
  #onChange;

  constructor(client, cancel, answer, onChange) {
    this.#client = client;
    this.#cancel = cancel;
    this.#onChange = onChange;
    this.answer = answer;
    if (answer.status === "STOPPING") this.#sendStop();
    this.done = this.#read().then(() => this.answer);
  }

  detach() {
    this.#reading.abort();
  }

  stop() {
    const { status } = this.answer;
    if (!isLive(this.answer) || status === "STOPPING") return;
    if (status === "RECONNECTING") this.#endHere();
    else this.#change({ status: "STOPPING" });
    this.#sendStop();
  }

  /** The stream's last chunk reports a stop that arrives. One that cannot takes effect here. */
  async #sendStop() {
    for (const deadline = Date.now() + ABANDON_MS; Date.now() < deadline; await wait(1000)) {
      try {
        return await this.#cancel();
      } catch (error) {
        this.#endHere();
        if (error.code !== "UNREACHABLE") return;
      }
    }
  }

  #endHere() {
    const choices = this.answer.choices.map((choice) => {
      return { ...choice, finishReason: choice.finishReason ?? "CANCELLED" };
    });
    this.#change({ status: "DONE", choices });
    this.detach();
  }

  #change(changes) {
    if (this.#reading.signal.aborted || !isLive(this.answer)) return;
    this.answer = { ...this.answer, ...changes };
    this.#onChange(this.answer);
  }

  async #read() {
    for (let failures = 0; isLive(this.answer) && !this.#reading.signal.aborted;) {
      try {
        await this.#connect(() => (failures = 0));
      } catch (error) {
        if (error.code !== "UNREACHABLE") this.#fail(error);
        else if (this.answer.status === "STOPPING") this.#endHere();
        else if (++failures >= FIRST_ATTEMPTS && !this.answer.begun) {
          this.#fail(error.cause ? error : await whyUnreachable(this.#client.url));
        } else {
          this.#change({ status: "RECONNECTING" });
          await wait(Math.min(100 * 2 ** failures, MAX_PAUSE_MS));
        }
      }
    }
  }

  #fail({ message, extensions = { code: "INTERNAL" } }) {
    this.#change({ status: "FAILED", error: { ...extensions, message } });
  }

  async #connect(onHeard) {
    const replayed = new Set();
    const onData = (data) => {
      const [chunk] = Object.values(data);
      let { choices, status } = this.answer;
      // Each connection starts from the beginning, and tokens have no offset to say so.
      const index = chunk.index ?? 0;
      if (!replayed.has(index) && choices[index]) {
        choices = choices.with(index, { ...choices[index], tokens: [] });
      }
      replayed.add(index);
      const { model, usage } = chunk.generation ?? {};
      if (status !== "STOPPING") status = usage?.completionTokens === 0 ? "WAITING" : "WRITING";
      onHeard();
      this.#change({ choices: fold(choices, chunk), status, model, usage, begun: true });
    };
    await this.#client.subscribe(operationOf(this.answer), onData, this.#reading.signal);
    // A beam search may find fewer sequences than were asked for.
    const choices = this.answer.choices.filter(({ finishReason }) => finishReason);
    if (choices.length) this.#change({ status: "DONE", choices });
    else this.#fail(failure("INTERNAL", "The stream ended with no finishReason. Is it selected?"));
  }
}
