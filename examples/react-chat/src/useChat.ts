// A conversation that survives a reload or a lost connection in mid-answer.

import { Client, chat, type MessageInput } from "torchberry-client";
import { useAnswer } from "torchberry-client/react";

const url = import.meta.env.VITE_TORCHBERRY_URL ?? "http://127.0.0.1:8000/graphql";
const client = new Client({ url });

export function useChat() {
  const { answer, text, error, live, ask, stop, retry } = useAnswer(client, "chat");
  // The answer holds its request, so it is all the state there is.
  const asked = answer?.variables.input.messages ?? [];
  const messages: MessageInput[] = text ? [...asked, { role: "ASSISTANT", content: text }] : asked;
  const reply = (messages: MessageInput[]) => ask(chat({ messages, temperature: 0.7 }));
  const isFull = error?.code === "CONTEXT_LENGTH_EXCEEDED";

  return {
    messages,
    status: answer?.status,
    live,
    stop,
    error: isFull ? "This is more than the model can hold." : error?.message,
    /** Templates want the roles to alternate, so a question with no answer gives way. */
    send: (content: string) =>
      reply([...(text ? messages : asked.slice(0, -1)), { role: "USER", content }]),
    retry: isFull ? undefined : retry,
    forget:
      isFull && asked.length > 1
        ? () => reply(asked.slice(2 * Math.ceil((asked.length - 1) / 4)))
        : undefined,
  };
}
