// One generation, followed by its key through reloads and lost connections.
// An answer is plain data, so that it can be stored and taken up by another tab.

import { ConnectionLost, signedIn, stream } from "./client.js";

const CANCEL = "mutation ($key: ID!) { cancelGeneration(key: $key) { status } }";

function selection({ logprobs }) {
  const tokens = `
    tokens {
      text bytes logprob
      alternatives { text logprob }
    }`;
  return `{
    offset delta reasoningOffset reasoningDelta
    status finishReason${logprobs ? tokens : ""}
    generation {
      usage { completionTokens }
    }
  }`;
}

export function operationFor(field, input) {
  const type = `${field[0].toUpperCase()}${field.slice(1)}Input`;
  const query = `subscription ($input: ${type}!) {
  ${field}(input: $input) ${selection(input)}
}`;
  return { query, variables: { input } };
}

export function newAnswer(field, input) {
  // crypto.randomUUID is missing on plain HTTP, other than on localhost.
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  const key = Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
  const request = { field, input };
  return { key, request, text: "", tokens: [], tokenCount: 0, asked: Date.now() };
}

export const isLive = (answer) => Boolean(answer && !answer.finishReason && !answer.error);

export function stateOf(answer) {
  if (answer.error) return "Failed";
  if (answer.finishReason) {
    const words = { LENGTH: "Length limit", CANCELLED: "Stopped", ABANDONED: "Abandoned" };
    return words[answer.finishReason] ?? "Done";
  }
  if (answer.offline) return "Reconnecting";
  if (answer.stopping) return "Stopping";
  return answer.tokenCount ? "Writing" : "Waiting";
}

/** Follows one answer at a time. `draw` hears of every change, and `save` of those worth keeping. */
export class Follower {
  #answer = null;
  #following = new AbortController();

  constructor(draw, save) {
    this.draw = draw;
    this.save = save;
    addEventListener("pagehide", () => isLive(this.#answer) && save());
  }

  /** Gives the answer to show: the one being followed, if `answer` is another tab's copy of it. */
  follow(answer) {
    if (isLive(answer) && answer.key === this.#answer?.key) return this.#answer;
    this.#following.abort();
    this.#following = new AbortController();
    this.#answer = answer;
    if (isLive(answer)) this.#read(answer, this.#following.signal);
    return answer;
  }

  async stop() {
    const answer = this.#answer;
    if (!isLive(answer)) return;
    answer.stopping = true;
    this.save();
    this.draw();
    try {
      await signedIn(() => cancel(answer));
    } catch {
      // The stream may be alive though the stop was lost. Its next connection sends it again.
      if (answer !== this.#answer) return;
      this.#answer = null;
      this.follow(answer);
    }
  }

  async #read(answer, signal) {
    let pause = 0;
    while (isLive(answer) && !signal.aborted) {
      const take = reader(answer);
      const onData = (data) => {
        const first = !answer.begun;
        take(Object.values(data)[0]);
        pause = 0;
        if (first || !isLive(answer)) this.save();
        this.draw();
      };
      try {
        if (answer.stopping) await signedIn(() => cancel(answer));
        await signedIn(() => stream(resumption(answer), onData, signal));
      } catch (error) {
        if (error instanceof ConnectionLost) answer.offline = true;
        else {
          const forgotten = error.code === "GENERATION_NOT_FOUND";
          answer.error = forgotten ? "The server no longer has this answer." : error.message;
          this.save();
        }
        this.draw();
      }
      pause = Math.min(2 * pause + 200, 3000);
      await wait(pause);
    }
  }
}

const wait = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// On a new socket, since a connection that the browser has kept may have gone silent.
const cancel = ({ key }) => stream({ query: CANCEL, variables: { key } });

/** Once it has begun it is only attached to, since a forgotten key would start it afresh. */
function resumption({ key, request: { field, input }, begun }) {
  if (!begun) return operationFor(field, { ...input, key });
  const query = `subscription ($key: ID!) { generation(key: $key) ${selection(input)} }`;
  return { query, variables: { key } };
}

/** Applies one connection's chunks, which start from the answer's beginning. */
function reader(answer) {
  const tokens = [];
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  let first = null;
  return (chunk) => {
    for (const { bytes, ...token } of chunk.tokens ?? []) {
      const data = Uint8Array.from(atob(bytes), (character) => character.charCodeAt(0));
      tokens.push({ ...token, shown: decoder.decode(data, { stream: true }) });
    }
    const { finishReason, reasoningOffset, reasoningDelta } = chunk;
    const reasoning = (answer.reasoning ?? "").slice(0, reasoningOffset) + reasoningDelta;
    const tokenCount = chunk.generation.usage.completionTokens;
    const text = answer.text.slice(0, chunk.offset) + chunk.delta;
    Object.assign(answer, { text, tokens, tokenCount, reasoning, finishReason });
    Object.assign(answer, { begun: true, offline: false });
    if (finishReason) delete answer.request;
    if (!tokenCount) return;
    const now = Date.now();
    answer.firstTokenMs ??= now - answer.asked;
    first ??= { now, tokenCount };
    if (tokenCount > first.tokenCount && now > first.now) {
      answer.tokensPerSecond = (1000 * (tokenCount - first.tokenCount)) / (now - first.now);
    }
  };
}
