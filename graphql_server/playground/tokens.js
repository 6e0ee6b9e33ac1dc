// An answer's text, as tokens coloured by probability, with their alternatives in a popover.

import { element, find, setText } from "./dom.js";

const popover = find("#rivals");
let current = null;
let leaving;

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.1 ? "<0.1%" : `${value.toFixed(1)}%`;
}

const visible = (text) => text.replaceAll(" ", "·").replaceAll("\n", "↵") || "end";

function hide() {
  current?.classList.remove("current");
  current = null;
  popover.hidden = true;
}

function hideSoon({ pointerType }) {
  if (pointerType === "mouse") leaving = setTimeout(hide, 150);
}

popover.onpointerenter = () => clearTimeout(leaving);
popover.onpointerleave = hideSoon;
popover.onmousedown = (event) => event.preventDefault(); // the text keeps the focus
addEventListener("pointerdown", ({ target }) => popover.contains(target) || hide());
addEventListener("scroll", () => current && place(), { capture: true });

function place() {
  const box = [...current.getClientRects()].at(-1);
  if (!box) return hide();
  const { offsetWidth: width, offsetHeight: height } = popover;
  const below = box.bottom + height + 12 < innerHeight;
  const { right } = current.closest(".column").getBoundingClientRect();
  popover.style.left = `${Math.max(8, Math.min(box.left - 12, right - width - 12))}px`;
  popover.style.top = `${below ? box.bottom + 6 : box.top - height - 6}px`;
}

function row(token, chosen, onclick) {
  const node = element(
    "button.rival",
    { onclick, disabled: !onclick, tabIndex: -1 },
    element("code", {}, visible(token.text)),
    element("i"),
    element("span", {}, percent(token.logprob)),
  );
  node.classList.toggle("chosen", chosen);
  node.style.setProperty("--p", Math.exp(token.logprob));
  return node;
}

export class TokenText {
  node = element("span.output");
  #tokens = [];

  /** `onBranch` gets the text up to a token, with an alternative in that token's place. */
  constructor(onBranch = null) {
    this.onBranch = onBranch;
    const point = ({ target }) => target !== this.node && this.#open(target);
    this.node.onpointerover = (event) => event.pointerType === "mouse" && point(event);
    this.node.onclick = point;
    this.node.onpointerleave = hideSoon;
    this.node.onfocus = () => this.node.matches(":focus-visible") && this.#step(1);
    this.node.onblur = hide;
    this.node.onkeydown = (event) => this.#onKey(event);
  }

  show({ text, tokens, reasoning }) {
    // A reasoning model's tokens begin with its thoughts, which are no part of the text.
    this.#tokens = reasoning ? [] : tokens;
    if (!this.#tokens.length) {
      this.node.removeAttribute("tabindex");
      return setText(this.node, text);
    }
    this.node.tabIndex = 0;
    if (!this.node.firstElementChild) this.node.replaceChildren();
    const spans = [...this.node.children];
    for (const stale of spans.splice(tokens.length)) stale.remove();
    // The text decides what is shown: it leaves out a stop, and some tokenizers' first space.
    let start = 0;
    tokens.forEach(({ shown, logprob }, index) => {
      const piece = start || text.startsWith(shown) ? shown : shown.trimStart();
      const end = index === tokens.length - 1 ? text.length : start + piece.length;
      const span = spans[index] ?? this.node.appendChild(element("span.token"));
      setText(span, text.slice(start, end));
      span.classList.toggle("break", start < end && text[start] === "\n");
      if (span.logprob !== logprob) span.style.setProperty("--p", Math.exp(logprob));
      span.logprob = logprob;
      start = end;
    });
    if (current && !current.isConnected) hide();
  }

  #open(span) {
    const spans = [...this.node.children];
    const index = spans.indexOf(span);
    const token = this.#tokens[index];
    const isChosen = (rival) => rival.text === token.text && rival.logprob === token.logprob;
    const rivals = token.alternatives ?? [];
    const branch = (rival) => () => {
      hide();
      this.onBranch(
        spans
          .slice(0, index)
          .map((each) => each.textContent)
          .join("") + rival.text,
      );
    };
    const rows = (rivals.some(isChosen) ? rivals : [...rivals, token]).map((rival) => {
      const whole = rival.text && !rival.text.includes("\ufffd");
      return row(rival, isChosen(rival), this.onBranch && whole ? branch(rival) : null);
    });
    const how = this.node.matches(":focus-visible") ? `Press 1–${rows.length}` : "Pick one";
    const hint = this.onBranch ? `${how} to branch from here` : "The likeliest tokens here";
    clearTimeout(leaving);
    hide();
    current = span;
    span.classList.add("current");
    popover.replaceChildren(...rows, element("p.caption", {}, hint));
    popover.hidden = false;
    place();
  }

  #step(by) {
    const spans = [...this.node.children].filter((span) => span.textContent);
    const next = spans[spans.indexOf(current) + by];
    if (!next) return;
    next.scrollIntoView({ block: "nearest" });
    this.#open(next);
  }

  #onKey(event) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (by) this.#step(by);
    else if (event.key === "Escape" && current) hide();
    else if (current && /^[1-9]$/.test(event.key)) popover.children[event.key - 1]?.click();
    else return;
    event.preventDefault();
  }
}
