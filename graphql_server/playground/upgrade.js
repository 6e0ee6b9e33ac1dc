// Rewrites what release 0.1.0 kept in the browser, which has format 1, in today's form.

import { chat, completion } from "./client/index.js";

const base64 = (text) => btoa(String.fromCharCode(...new TextEncoder().encode(text)));

const token = ({ shown, text, logprob, alternatives }) => ({
  bytes: base64(shown ?? text),
  logprob,
  alternatives: alternatives?.map(token),
});

function answer(blank, { text, reasoning, tokens, tokenCount, finishReason, error, ...speeds }) {
  const [choice] = blank.choices;
  return {
    ...blank,
    status: error ? "FAILED" : "DONE",
    error: error && { message: error },
    usage: { completionTokens: tokenCount },
    firstTokenMs: speeds.firstTokenMs,
    tokensPerSecond: speeds.tokensPerSecond,
    choices: [
      {
        ...choice,
        text,
        reasoning: reasoning ?? "",
        tokens: tokens.map(token),
        finishReason: finishReason ?? (error ? undefined : "ABANDONED"),
      },
    ],
  };
}

const turn = (old) => ({ question: old.question, answer: answer(chat({}), old.answer) });

/** By its old name, each gives its new name and value. */
export const UPGRADES = {
  chat: ({ turns }) => [
    "chat.first",
    turns.length ? { turns: turns.map(turn), forgotten: 0, changed: Date.now() } : undefined,
  ],
  completion: ({ prompt, answer: old }) => [
    "completion",
    old ? [answer(completion({ prompt, logprobs: true }), old)] : [],
  ],
  settings: ({ formatText = "", ...old }) => [
    "settings",
    Object.fromEntries(
      Object.entries({ ...old, responseFormat: formatText }).map(([name, each]) => [name, typeof each === "number" ? `${each}` : each]),
    ),
  ],
};
