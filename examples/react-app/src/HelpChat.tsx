import { type AnswerOf, subscription } from "torchberry-client";
import { useAnswer } from "torchberry-client/react";
import { Ask } from "./Ask";
import { client } from "./client";
import { graphql } from "./gql";
import type { HelpSubscription, HelpSubscriptionVariables, Turn } from "./gql/graphql";

const Help = graphql(`
  subscription Help($messages: [Turn!]!, $key: ID!) {
    help(messages: $messages, key: $key) {
      offset
      delta
      finishReason
    }
  }
`);

type Answer = AnswerOf<HelpSubscription, HelpSubscriptionVariables>;

/** With the new question, they stay within the schema's @limit(items: 20). */
const REMEMBERED_TURNS = 18;

export function HelpChat() {
  const { answer, text, error, live, ask, stop, retry } = useAnswer<Answer>(client, "help");
  const reply: Turn = { role: "ASSISTANT", content: text };
  const turns = answer ? [answer.variables.messages, reply].flat() : [];

  function send(content: string) {
    const answered = text ? turns : turns.slice(0, -2);
    const messages: Turn[] = [...answered.slice(-REMEMBERED_TURNS), { role: "USER", content }];
    ask(subscription(Help, { messages }));
  }

  return (
    <aside aria-label="Help">
      <h2>Help</h2>
      <div role="log">
        <div aria-busy={live}>
          {turns.map(({ role, content }, index) => (
            <p key={index} className={role}>
              {content}
            </p>
          ))}
        </div>
      </div>
      {error && (
        <p role="alert">
          {error.message} <button onClick={retry}>Try again</button>
        </p>
      )}
      <Ask
        label="Ask about cooking"
        action="Send"
        maxLength={2000}
        writing={live}
        onAsk={send}
        onStop={stop}
      />
    </aside>
  );
}
