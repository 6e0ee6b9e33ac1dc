import type { Answer, ChatAnswer, Client, Failure, FinishReason } from "./index.js";

/** One answer at a time. It is kept in `sessionStorage` under `name`, which must not change. */
export function useAnswer<A extends Answer = ChatAnswer>(
  client: Client,
  name: string,
): {
  answer: A | undefined;
  /** These three are the first choice's. */
  text: string;
  value: A["choices"][number]["value"];
  finishReason: FinishReason | null | undefined;
  error: Failure | undefined;
  live: boolean;
  /** Stops the answer before. With nothing, it clears that one. */
  ask(answer?: A): void;
  stop(): void;
  retry(): void;
};
