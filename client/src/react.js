// The React hook: one answer at a time, which carries on after a reload.

import { useEffect, useRef, useState } from "react";
import { isLive, retried } from "./answer.js";

function restore(name) {
  try {
    const answer = JSON.parse(sessionStorage.getItem(`torchberry.${name}`));
    return answer?.choices ? answer : undefined;
  } catch {
    return undefined; // a server has no storage, and a browser may forbid it
  }
}

function keep(name, answer) {
  try {
    sessionStorage.setItem(`torchberry.${name}`, JSON.stringify(answer ?? null));
  } catch {
    // With storage full or forbidden, the answer still streams.
  }
}

export function useAnswer(client, name) {
  const [asked, setAsked] = useState(() => restore(name));
  const [answer, setAnswer] = useState(asked);
  const following = useRef(undefined);

  // The key makes a second run of this effect attach, and its cleanup cancels nothing.
  useEffect(() => {
    if (!asked) return;
    const latest = following.current?.answer;
    const own = client.follow(latest?.key === asked.key ? latest : asked, setAnswer);
    following.current = own;
    return () => own.detach();
  }, [client, asked]);

  useEffect(() => keep(name, answer), [name, answer]);

  function ask(next) {
    following.current?.stop();
    following.current?.detach();
    following.current = undefined;
    setAsked(next);
    setAnswer(next);
  }

  return {
    answer,
    text: answer?.choices[0].text ?? "",
    value: answer?.choices[0].value,
    finishReason: answer?.choices[0].finishReason,
    error: answer?.error,
    live: isLive(answer),
    ask,
    stop: () => following.current?.stop(),
    retry: () => answer && ask(retried(answer)),
  };
}
