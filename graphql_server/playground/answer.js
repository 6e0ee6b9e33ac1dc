// Follows the answer of one place on the page, and puts its state into words.

import { isLive, retried } from "./client/index.js";
import { showRefusal } from "./controls.js";
import { MAIN } from "./server.js";

const STATES = {
  WAITING: "Waiting",
  WRITING: "Writing",
  RECONNECTING: "Reconnecting",
  STOPPING: "Stopping",
  FAILED: "Failed",
  LENGTH: "Length limit",
  TIMEOUT: "Timed out",
  CANCELLED: "Stopped",
  ABANDONED: "Abandoned",
  TOOL_CALLS: "Awaits results",
};

export function stateOf({ status, choices }) {
  const cut = choices.find(({ finishReason }) => finishReason in STATES);
  return STATES[status] ?? STATES[cut?.finishReason] ?? "Done";
}

export const isTooLong = (answer) => answer?.error?.code === "CONTEXT_LENGTH_EXCEEDED";

/** `what` names the prompt. */
export function errorOf(answer, what) {
  const { code, message = "", promptTokens, contextLength } = answer?.error ?? {};
  if (code === "GENERATION_NOT_FOUND") return "The server no longer has the rest of this answer.";
  if (!isTooLong(answer)) return message;
  const [used, room] = [promptTokens, contextLength].map((count) => count.toLocaleString());
  return `${what} leaves no room for an answer: it takes ${used} tokens, and the model holds ${room}.`;
}

export class Follower {
  #following = null;
  #speed = {};

  /** `onChange` gets each new state of the answer, and whether it is worth saving. */
  constructor(onChange, client = MAIN.client) {
    this.onChange = onChange;
    this.client = client;
    addEventListener("pagehide", () => isLive(this.#answer) && this.#report(this.#answer, true));
    addEventListener("credential", () => {
      if (["UNAUTHENTICATED", "FORBIDDEN"].includes(this.#answer?.error?.code)) this.retry();
    });
  }

  get #answer() {
    return this.#following?.answer;
  }

  /** Gives the answer to show. Of two copies of one answer, this tab's gives way only to a whole one. */
  follow(answer) {
    const own = this.#answer;
    if (own && own.key === answer?.key && answer.status !== "DONE") {
      return { ...own, ...this.#speed };
    }
    this.#start(answer);
    return answer;
  }

  stop() {
    this.#following?.stop();
  }

  retry() {
    this.#restart(retried(this.#answer));
  }

  #restart(answer) {
    this.#start(answer);
    this.#report(answer, true);
  }

  #report(answer, worthSaving) {
    this.onChange({ ...answer, ...this.#speed }, worthSaving);
  }

  #start(answer) {
    this.#following?.detach();
    this.#speed = {};
    const started = Date.now();
    let before = answer;
    let first = null;
    const onChange = (now) => {
      const { error, status, usage, variables } = now;
      // A limit that is more than the room left is still met by writing all that fits.
      if (isTooLong(now) && error.field === "maxTokens" && variables.input?.maxTokens) {
        const input = { ...variables.input, maxTokens: undefined };
        return this.#restart({ ...answer, variables: { input } });
      }
      if (usage?.completionTokens && status === "WRITING") {
        first ??= { at: Date.now(), count: usage.completionTokens };
        if (!answer.begun) this.#speed.firstTokenMs = first.at - started;
        const [count, ms] = [usage.completionTokens - first.count, Date.now() - first.at];
        if (count && ms) this.#speed.tokensPerSecond = (1000 * count) / ms;
      }
      if (error && now.field) showRefusal(error);
      // Only a refusal of the request holds for every tab. Another may have a key that works.
      const refused = error && !now.begun && !["UNAUTHENTICATED", "FORBIDDEN"].includes(error.code);
      const isNews = now.begun !== before.begun || ["DONE", "STOPPING"].includes(status);
      if (status === "RECONNECTING" || error?.code === "UNREACHABLE") {
        dispatchEvent(new Event("unreachable"));
      }
      before = now;
      this.#report(now, error ? refused : isNews);
    };
    this.#following = answer && this.client.follow(answer, onChange);
  }
}
