import { Ask } from "./Ask";
import { graphql } from "./gql";
import type { HelpSubscription, Turn } from "./gql/graphql";
import { useAnswer } from "./useAnswer";

const Help = graphql(`
  subscription Help($messages: [Turn!]!, $key: ID!) {
    chunk: help(messages: $messages, key: $key) {
      offset
      delta
      finishReason
    }
  }
`);

/** A resent subscription starts again at offset 0, so a chunk is never just appended. */
const fold = ({ offset, delta }: HelpSubscription["chunk"], text = "") =>
  text.slice(0, offset) + delta;

/** With the new question, they stay within the schema's @limit(items: 20). */
const REMEMBERED_TURNS = 18;

export function HelpChat() {
  const { input, value: text = "", ...answer } = useAnswer("help", Help, fold);
  const reply: Turn = { role: "ASSISTANT", content: text };
  const turns = input ? [input.messages, reply].flat() : [];

  function ask(content: string) {
    const answered = text ? turns : turns.slice(0, -2);
    answer.ask({ messages: [...answered.slice(-REMEMBERED_TURNS), { role: "USER", content }] });
  }

  return (
    <aside aria-label="Help">
      <h2>Help</h2>
      <div role="log">
        <div aria-busy={answer.writing}>
          {turns.map(({ role, content }, index) => (
            <p key={index} className={role}>
              {content}
            </p>
          ))}
        </div>
      </div>
      {answer.error && <p role="alert">{answer.error}</p>}
      <Ask
        label="Ask about cooking"
        action="Send"
        maxLength={2000}
        writing={answer.writing}
        onAsk={ask}
        onStop={answer.stop}
      />
    </aside>
  );
}
