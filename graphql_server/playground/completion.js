// The completion view.

import { Follower, isLive, newAnswer, operationFor, stateOf } from "./answer.js";
import { Composer } from "./composer.js";
import { chosenInput } from "./controls.js";
import { element, find, keepingEnd, setText } from "./dom.js";
import { keepDraft, stored } from "./store.js";
import { TokenText } from "./tokens.js";

const FIRST_PROMPT = "The lighthouse keeper opened the door, and there on the step";
const INVITATION = "The continuation appears here, each token coloured by how likely it was.";

const FIGURES = {
  "Tokens/s": ({ tokensPerSecond }) => tokensPerSecond?.toFixed(1),
  "First token": ({ firstTokenMs }) => firstTokenMs && `${(firstTokenMs / 1000).toFixed(2)} s`,
  Tokens: ({ tokenCount }) => String(tokenCount),
  Perplexity({ tokens }) {
    const sum = tokens.reduce((total, { logprob }) => total + logprob, 0);
    return (
      tokens.length &&
      Math.exp(-sum / tokens.length).toLocaleString("en", {
        maximumSignificantDigits: 3,
        notation: "compact",
      })
    );
  },
};

export function completionView(section, redraw) {
  const store = stored("completion", { prompt: "", answer: null }, takeUp);
  const follower = new Follower(redraw, store.save);
  const composer = new Composer(
    find("form", section),
    "Complete",
    (key) => key.ctrlKey || key.metaKey,
  );
  const prompt = element("span.prompt");
  const text = new TokenText((branch) => complete(store.value.prompt + branch));
  const error = element("p.error", { role: "alert" });
  const state = element("span.state");
  const page = find(".page", section);
  page.append(prompt, text.node, error);
  composer.form.elements.go.before(state);
  const figures = Object.entries(FIGURES).map(([name, read]) => {
    const value = element("dd");
    find(".figures", section).append(element("div", {}, element("dt", {}, name), value));
    return (answer) => setText(value, (answer && read(answer)) || "–");
  });

  function takeUp() {
    store.value.answer = follower.follow(store.value.answer);
    redraw();
  }

  const inputFor = (prompt) => ({ prompt, ...chosenInput(true) });

  function complete(prompt) {
    follower.stop();
    composer.field.value = prompt;
    store.value = { prompt, answer: newAnswer("completion", inputFor(prompt)) };
    store.save();
    takeUp();
  }

  composer.form.onsubmit = (event) => {
    event.preventDefault();
    if (isLive(store.value.answer)) follower.stop();
    else if (composer.field.value) complete(composer.field.value);
  };
  keepDraft(composer.field, "completion", store.value.prompt || FIRST_PROMPT);
  takeUp();

  return {
    stop: () => follower.stop(),
    field: composer.field,
    operation: () => operationFor("completion", inputFor(composer.field.value)),

    draw() {
      const { answer } = store.value;
      setText(prompt, answer ? store.value.prompt : INVITATION);
      setText(error, answer?.error ?? "");
      setText(state, answer ? stateOf(answer) : "");
      keepingEnd(page, () => text.show(answer ?? { text: "", tokens: [] }));
      section.classList.toggle("live", isLive(answer));
      for (const draw of figures) draw(answer);
      composer.draw(isLive(answer));
      const typed = composer.field.value;
      composer.count(typed ? { model: chosenInput().model, prompts: [typed] } : null);
    },
  };
}
