// A conversation that survives a reload or a lost connection in mid-answer.

import { useEffect, useState } from "react";
import { run } from "./client";
import { graphql } from "./gql";
import type { MessageInput } from "./gql/graphql";

const Answer = graphql(`
  subscription Answer($key: ID!, $messages: [MessageInput!]!) {
    chat(input: { key: $key, messages: $messages, temperature: 0.7, maxTokens: 500 }) {
      offset
      delta
      finishReason
    }
  }
`);

const Stop = graphql(`
  mutation Stop($key: ID!) {
    cancelGeneration(key: $key) {
      status
    }
  }
`);

/** There is a `key` while the last message is being answered. */
type Chat = { messages: MessageInput[]; key?: string; error?: string };

const restore = (): Chat => JSON.parse(sessionStorage.getItem("chat") ?? '{"messages": []}');

export function useChat() {
  const [chat, setChat] = useState(restore);
  const [answer, setAnswer] = useState("");
  const { messages, key } = chat;

  useEffect(() => sessionStorage.setItem("chat", JSON.stringify(chat)), [chat]);

  // The same input with the same key attaches, so this effect may run any number of times.
  useEffect(() => {
    if (!key) return;
    let text = "";
    return run(
      Answer,
      { key, messages },
      ({ chat: chunk }) => {
        text = text.slice(0, chunk.offset) + chunk.delta;
        setAnswer(text);
        if (chunk.finishReason)
          setChat({ messages: [...messages, { role: "ASSISTANT", content: text }] });
      },
      (error) => setChat({ messages: messages.slice(0, -1), error }),
    );
  }, [key, messages]);

  return {
    messages,
    error: chat.error,
    answer: key ? answer : null,
    send(content: string) {
      setAnswer("");
      setChat({ messages: [...messages, { role: "USER", content }], key: crypto.randomUUID() });
    },
    // The stream's last chunk reports the stop.
    stop: () => key && run(Stop, { key }, () => {}, console.error),
  };
}
