// An answer's text, as tokens coloured by probability, with their alternatives in a popover.

import { extendPieces, finished, rivalsOf, withRest, withoutStump } from "./characters.js";
import { element, find, setText } from "./dom.js";

const MAX_RIVALS = 5;
const FINISH_PAUSE_MS = 200;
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
  const { right } = current.closest("main").getBoundingClientRect();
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
  /** Gets the text up to a token, with an alternative in that token's place. */
  onBranch = null;
  /** Gives the likeliest tokens that follow the tokens it gets. */
  likeliestAfter = null;
  #tokens = [];
  #whole = [];
  #pieces = [];
  #text = null;

  constructor() {
    const point = ({ target }) => target !== this.node && this.#open(target);
    this.node.onpointerover = (event) => event.pointerType === "mouse" && point(event);
    this.node.onclick = point;
    this.node.onpointerleave = hideSoon;
    this.node.onfocus = () => this.node.matches(":focus-visible") && this.#step(1);
    this.node.onblur = hide;
    this.node.onkeydown = (event) => this.#onKey(event);
  }

  show({ text: written, tokens }) {
    const text = withoutStump(written);
    if (tokens === this.#tokens && text === this.#text) return;
    if (tokens[0] !== this.#tokens[0] || tokens.length < this.#tokens.length) this.#whole = [];
    [this.#tokens, this.#text] = [tokens, text];
    const pieces = (this.#pieces = withRest(extendPieces(this.#whole, tokens), tokens));
    // It stays focusable while a new answer is awaited, or a pick by keyboard would lose the focus.
    if (pieces.length) this.node.tabIndex = 0;
    else return setText(this.node, text);
    if (!this.node.firstElementChild) this.node.replaceChildren();
    const spans = [...this.node.children];
    for (const stale of spans.splice(pieces.length)) stale.remove();
    // The text decides what is shown: it leaves out a stop, and some tokenizers' first space.
    let start = 0;
    pieces.forEach(({ text: own, logprob }, index) => {
      const shown = start || text.startsWith(own) ? own : own.trimStart();
      const end = index === pieces.length - 1 ? text.length : start + shown.length;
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
    clearTimeout(leaving);
    hide();
    current = span;
    span.classList.add("current");
    const piece = this.#pieces[[...this.node.children].indexOf(span)];
    piece.rivals ??= rivalsOf(piece);
    this.#list(span, piece);
    const isOpen = ({ text }) => text === null;
    if (!this.likeliestAfter || !piece.rivals.slice(0, MAX_RIVALS).some(isOpen)) return;
    setTimeout(() => current === span && this.#finish(span, piece), FINISH_PAUSE_MS);
  }

  /** Asks the model how the likeliest rivals that end inside a character would go on. */
  async #finish(span, piece) {
    const before = this.#tokens.slice(0, piece.start);
    const finish = async (rival, index) => {
      if (rival.text !== null || index >= MAX_RIVALS) return rival;
      const more = await this.likeliestAfter([...before, ...rival.tokens]).catch(() => []);
      return finished(rival, more) ?? rival;
    };
    piece.rivals = await (piece.finishing ??= Promise.all(piece.rivals.map(finish)));
    if (current === span) this.#list(span, piece);
  }

  #list(span, piece) {
    const likeliest = (all) => all.toSorted((a, b) => b.logprob - a.logprob);
    const readable = piece.rivals.filter(({ text }) => text !== null && !text.includes("\ufffd"));
    const branch = (rival) => () => {
      const spans = [...this.node.children];
      const before = spans.slice(0, spans.indexOf(span)).map((each) => each.textContent);
      hide();
      this.onBranch(before.join("") + rival.text);
    };
    const rows = likeliest([piece, ...likeliest(readable).slice(0, MAX_RIVALS)]).map((rival) =>
      row(rival, rival === piece, this.onBranch && rival.text ? branch(rival) : null),
    );
    const how = this.node.matches(":focus-visible") ? `Press 1–${rows.length}` : "Pick one";
    const hint = this.onBranch ? `${how} to branch from here` : "The likeliest tokens here";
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
