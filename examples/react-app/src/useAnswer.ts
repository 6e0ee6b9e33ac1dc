// One answer that streams, stops, and carries on after a reload or a lost connection.

import { useEffect, useState } from "react";
import { graphql } from "./gql";
import type { FinishReason, TypedDocumentString } from "./gql/graphql";
import { socket } from "./socket";

const Stop = graphql(`
  mutation Stop($key: ID!) {
    cancelGeneration(key: $key)
  }
`);

type Answer<Input, Value> = {
  input?: Input;
  /** There is one while the answer is being written. */
  key?: string;
  value?: Value;
  finishReason?: FinishReason | null;
  error?: string;
};

/** The subscription takes a `$key`, and calls its field `chunk`. `fold` adds a chunk to the value. */
export function useAnswer<
  Chunk extends { finishReason?: FinishReason | null },
  Variables extends { key: unknown },
  Value,
>(
  name: string,
  subscription: TypedDocumentString<{ chunk: Chunk }, Variables>,
  fold: (chunk: Chunk, before?: Value) => Value,
) {
  type Input = Omit<Variables, "key">;
  const [answer, setAnswer] = useState<Answer<Input, Value>>(() =>
    JSON.parse(sessionStorage.getItem(name) ?? "{}"),
  );
  useEffect(() => sessionStorage.setItem(name, JSON.stringify(answer)), [name, answer]);

  // The same input with the same key attaches, so this effect may run any number of times.
  const { input, key } = answer;
  useEffect(() => {
    if (!key) return;
    const fail = (error: string) => setAnswer((now) => ({ ...now, key: undefined, error }));
    return socket.subscribe<{ chunk: Chunk }>(
      { query: subscription.toString(), variables: { ...input, key } },
      {
        next: ({ data, errors }) => {
          if (errors || !data) return fail(errors?.[0].message ?? "There was no answer.");
          const { finishReason } = data.chunk;
          setAnswer((now) => ({
            input,
            key: finishReason ? undefined : key,
            value: fold(data.chunk, now.value),
            finishReason,
          }));
        },
        error: (error) => fail(Array.isArray(error) ? error[0].message : "The connection failed."),
        complete: () => {},
      },
    );
  }, [subscription, fold, input, key]);

  return {
    ...answer,
    writing: key !== undefined,
    ask: (input: Input) => setAnswer({ input, key: crypto.randomUUID() }),
    // The stream's last chunk reports the stop.
    stop: () =>
      socket.subscribe(
        { query: Stop.toString(), variables: { key } },
        { next: () => {}, error: console.error, complete: () => {} },
      ),
  };
}
