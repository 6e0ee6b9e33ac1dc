// Draws one turn of a conversation, with what can be done to it.

import { errorOf, isTooLong, stateOf } from "./answer.js";
import { isLive } from "./client/index.js";
import { replyOf } from "./conversation.js";
import { button, copy, element, setText, stepper } from "./dom.js";
import { Markdown, codeBlock } from "./markdown.js";
import { thumbnail } from "./pictures.js";
import { drafts, keepDraft } from "./store.js";
import { TokenText } from "./tokens.js";

function summary({ model, tokensPerSecond }, { count }) {
  const tokens = count && `${count} token${count === 1 ? "" : "s"}`;
  const speed = tokensPerSecond && `${tokensPerSecond.toFixed(1)} tokens/s`;
  return [model, tokens, speed].filter(Boolean).join(" · ");
}

/** `ask` answers a turn in this one's place, or with a second argument of 1, after it. */
export function turnDrawer(conversation, index, ask) {
  const now = () => conversation.turns[index];
  const draftName = `${conversation.name}.${index}`;

  const pictures = element("div.pictures");
  const question = element("p.question");
  const given = element("div.results");
  const steps = stepper("version", (at) => conversation.showVersion(index, at));
  const edit = button("Edit", () => {
    setEdit(now().question);
    drawEditor();
    field.focus();
  });
  const tools = element("div.row", {}, steps.node, edit);
  const field = element("textarea", { ariaLabel: "Edited message", rows: 3, required: true });
  const setEdit = keepDraft(field, draftName);
  const resend = element("button.primary", {}, "Resend");
  const closeEditor = () => {
    drafts.set(draftName, undefined);
    drawEditor();
    edit.focus();
  };
  const choices = element("div.row", {}, resend, button("Cancel", closeEditor));
  const editor = element("form.edit", {}, field, choices);
  editor.onsubmit = (event) => {
    event.preventDefault();
    if (ask({ question: field.value, pictures: now().pictures })) closeEditor();
  };
  function drawEditor() {
    const editing = drafts.get(draftName) !== undefined;
    editor.hidden = !editing;
    question.hidden = editing || !question.textContent;
    tools.hidden = editing;
  }

  const thoughts = element("p");
  const reasoning = element("details", {}, element("summary", {}, "Reasoning"), thoughts);
  const [markdown, coloured] = [new Markdown(), new TokenText()];
  markdown.node.classList.add("output");
  const body = element("div");
  const calls = element("form.calls");
  calls.onsubmit = (event) => {
    event.preventDefault();
    const fields = calls.querySelectorAll("textarea");
    const result = ({ callId, name }, at) => ({ callId, name, text: fields[at].value });
    ask({ results: replyOf(now()).toolCalls.map(result) }, 1);
  };
  const error = element("p.error", { role: "alert" });
  const state = element("span.state");
  const figures = element("span.caption");
  const copying = button("Copy", () => copy(replyOf(now()).text, copying));
  const carryOn = button("Continue", () => {
    const { text, reasoning, count } = replyOf(now());
    ask({ ...now(), before: { text, reasoning, count } });
  });
  const again = button("Regenerate", () => ask({ ...now(), before: undefined }));
  const forget = button("Forget the older half and go on", () => {
    conversation.forgotten = conversation.halfway;
    ask(now());
  });
  forget.className = "chip";
  const actions = element("span", {}, copying, carryOn, again);
  const footer = element("footer.row", {}, state, figures, actions);
  const reply = element("div.reply", {}, reasoning, body, calls, error, forget, footer);
  const asked = element("div.asked", {}, pictures, question, given, editor, tools);
  const node = element("article", {}, asked, reply);
  let drawn = [];

  function drawCalls(toolCalls, awaited) {
    const nodes = toolCalls.flatMap(({ callId, name, arguments: text }) => {
      const block = codeBlock(`Call of ${name}`, text);
      if (!awaited) return [block];
      const label = `Result of ${name}`;
      const result = element("textarea", { ariaLabel: label, placeholder: label, rows: 1 });
      keepDraft(result, callId);
      return [block, result];
    });
    calls.replaceChildren(...nodes, awaited ? element("button.primary", {}, "Send results") : "");
  }

  function draw() {
    const { turns, live, forgotten } = conversation;
    const turn = now();
    const isLast = turn === conversation.last;
    const facts = [turn, isLast, live, forgotten, turns.length];
    if (facts.every((fact, at) => fact === drawn[at])) return;
    if (turn.pictures !== drawn[0]?.pictures) {
      pictures.replaceChildren(...(turn.pictures ?? []).map(thumbnail));
    }
    if (turn.results !== drawn[0]?.results) {
      const block = ({ name, text }) => codeBlock(`Result of ${name}`, text);
      given.replaceChildren(...(turn.results ?? []).map(block));
    }
    drawn = facts;
    const { answer, versions = [null], results } = turn;
    const written = replyOf(turn);
    const { responseFormat } = answer.variables.input;
    node.classList.toggle("forgotten", index < forgotten);
    setText(question, turn.question ?? "");
    drawEditor();
    tools.inert = resend.disabled = live;
    edit.hidden = Boolean(results);
    steps.draw(versions.indexOf(null), versions.length);

    setText(thoughts, written.reasoning);
    reasoning.hidden = !written.reasoning;
    const thinking = isLive(answer) && !written.text;
    if (thinking !== reasoning.thinking) reasoning.open = reasoning.thinking = thinking;
    // Tokens can be laid over the text only where they spell all of it and nothing else.
    const spelled = !written.reasoning && !written.toolCalls.length && !turn.before;
    const tokens = spelled ? written.tokens : [];
    const shown = tokens.length || responseFormat ? coloured : markdown;
    shown.show(shown === markdown ? written.text.trimStart() : { text: written.text, tokens });
    if (body.firstChild !== shown.node) body.replaceChildren(shown.node);
    drawCalls(written.toolCalls, isLast && !live && written.finishReason === "TOOL_CALLS");

    const canForget = isLast && isTooLong(answer) && conversation.halfway !== undefined;
    const advice = isTooLong(answer) && !canForget ? " Edit it to be shorter." : "";
    setText(error, errorOf(answer, canForget ? "This conversation" : "This message") + advice);
    const hasCalled = !isLast && written.finishReason === "TOOL_CALLS";
    setText(state, hasCalled ? "Done" : stateOf(answer));
    setText(figures, summary(answer, written));
    const isCut = !["STOP", "TOOL_CALLS"].includes(written.finishReason);
    const canGoOn = (written.text || written.reasoning) && !written.toolCalls.length;
    forget.hidden = !canForget;
    again.hidden = !isLast || live;
    carryOn.hidden = again.hidden || !isCut || !canGoOn || responseFormat || isTooLong(answer);
    copying.hidden = isLive(answer) || !written.text;
    reply.classList.toggle("live", isLive(answer));
    reply.classList.toggle("writing", isLive(answer));
  }
  return { node, draw };
}
