// The chat view.

import { Follower, isLive, newAnswer, operationFor, stateOf } from "./answer.js";
import { Composer } from "./composer.js";
import { chosenInput, settings } from "./controls.js";
import { copy, element, find, keepingEnd, setText } from "./dom.js";
import { keepDraft, stored } from "./store.js";
import { TokenText } from "./tokens.js";

export function chatView(section, redraw) {
  const store = stored("chat", { turns: [] }, takeUp);
  const follower = new Follower(redraw, store.save);
  // A phone's keyboard has no Shift+Enter, so there Enter makes a new line.
  const touch = matchMedia("(pointer: coarse)").matches;
  const composer = new Composer(find("form", section), "Send", (key) => !key.shiftKey && !touch);
  const scroller = find(".scroll", section);
  const list = find(".turns", section);
  const drawers = [];
  const turns = () => store.value.turns;
  const last = () => turns().at(-1);
  const draft = () => composer.field.value.trim();

  function takeUp() {
    const answer = follower.follow(last()?.answer);
    if (answer) last().answer = answer;
    redraw();
  }

  function messages(history, question) {
    const system = settings.value.system.trim();
    return [
      ...(system ? [{ role: "SYSTEM", content: system }] : []),
      // A question that got no answer is left out: templates want the roles to alternate.
      ...history
        .filter(({ answer }) => answer.text)
        .flatMap(({ question, answer }) => [
          { role: "USER", content: question },
          { role: "ASSISTANT", content: answer.text },
        ]),
      ...(question === null ? [] : [{ role: "USER", content: question }]),
    ];
  }

  const inputFor = (history, question) => ({
    messages: messages(history, question),
    ...chosenInput(settings.value.coloured),
  });

  function ask(question, history = turns()) {
    const answer = newAnswer("chat", inputFor(history, question));
    store.value.turns = [...history, { question, answer }];
    store.save();
    takeUp();
    scroller.scrollTop = scroller.scrollHeight;
    if (!touch) composer.field.focus();
  }

  const regenerate = () => ask(last().question, turns().slice(0, -1));

  composer.form.onsubmit = (event) => {
    event.preventDefault();
    if (isLive(last()?.answer)) follower.stop();
    else if (draft()) {
      ask(draft());
      composer.field.value = "";
    }
  };
  composer.form.elements.clear.onclick = () => {
    follower.stop();
    store.value.turns = [];
    store.save();
    takeUp();
    composer.field.focus();
  };
  for (const starter of find(".starters", section).children) {
    starter.onclick = () => ask(starter.textContent);
  }
  keepDraft(composer.field, "chat");
  takeUp();

  return {
    stop: () => follower.stop(),
    field: composer.field,

    /** What Send would ask, or with nothing typed, what Regenerate would. */
    operation() {
      const again = !draft() && last();
      const history = again ? turns().slice(0, -1) : turns();
      return operationFor("chat", inputFor(history, again?.question ?? (draft() || "Hello!")));
    },

    draw() {
      const live = isLive(last()?.answer);
      keepingEnd(scroller, () => {
        while (drawers.length > turns().length) drawers.pop().node.remove();
        turns().forEach((turn, index) => {
          drawers[index] ??= turnDrawer(list, regenerate);
          drawers[index].draw(turn, turn === last());
        });
        list.ariaBusy = live;
        find(".welcome", section).hidden = Boolean(last());
        composer.form.elements.clear.hidden = !last();
        composer.draw(live);
      });
      if (!live) {
        const counted = messages(turns(), draft() || (last()?.answer.text ? null : ""));
        composer.count({ model: chosenInput().model, messages: counted });
      }
    },
  };
}

function turnDrawer(list, regenerate) {
  const question = element("p.question");
  const thoughts = element("p");
  const reasoning = element("details", {}, element("summary", {}, "Reasoning"), thoughts);
  const text = new TokenText();
  const error = element("p.error", { role: "alert" });
  const state = element("span.state");
  const figures = element("span.caption");
  const copying = element("button.quiet", {}, "Copy");
  const again = element("button.quiet", { onclick: regenerate }, "Regenerate");
  const footer = element("footer.row", {}, state, figures, element("span", {}, copying, again));
  const reply = element("div.reply", {}, reasoning, text.node, error, footer);
  const node = list.appendChild(element("article", {}, question, reply));
  copying.onclick = () => copy(text.node.textContent, copying);
  let settled = null;

  function draw(turn, isLast) {
    const { answer } = turn;
    again.hidden = !isLast || isLive(answer);
    if (answer === settled) return;
    settled = isLive(answer) ? null : answer;
    setText(question, turn.question);
    setText(thoughts, answer.reasoning ?? "");
    setText(error, answer.error ?? "");
    setText(state, stateOf(answer));
    setText(figures, summary(answer));
    text.show(answer);
    reasoning.hidden = !answer.reasoning;
    copying.hidden = isLive(answer) || !answer.text;
    reply.classList.toggle("live", isLive(answer));
  }
  return { node, draw };
}

function summary({ tokenCount, tokensPerSecond }) {
  const count = tokenCount && `${tokenCount} token${tokenCount === 1 ? "" : "s"}`;
  const speed = tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`;
  return [count, speed].filter(Boolean).join(" · ");
}
