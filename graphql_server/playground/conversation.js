// A kept conversation: its turns, their earlier versions, and the messages that they make.
//
// A turn has a `question` and `pictures`, or the `results` of tool calls, and an `answer`.
// `before` is what was written before the answer was continued, with its `count` of tokens.
// `versions` are the turns that have stood from there on, with null for the present ones.

import { Follower } from "./answer.js";
import { withoutStump } from "./characters.js";
import { chat, isLive } from "./client/index.js";
import { chosenInput, settings } from "./controls.js";
import { load, save } from "./store.js";

export function replyOf({ answer, before = { text: "", reasoning: "" } }) {
  const [choice] = answer.choices;
  const whole = (part) => withoutStump(before[part] + choice[part]);
  const count = (before.count ?? 0) + (answer.usage?.completionTokens ?? 0);
  return { ...choice, text: whole("text"), reasoning: whole("reasoning"), count };
}

function asking({ question, pictures = [], results }) {
  if (results)
    return results.map(({ callId, text }) => ({ role: "TOOL", toolCallId: callId, content: text }));
  if (!pictures.length) return [{ role: "USER", content: question }];
  const parts = [
    ...pictures.map((image) => ({ image })),
    ...(question ? [{ text: question }] : []),
  ];
  return [{ role: "USER", parts }];
}

const assistant = ({ text, reasoning }) => ({
  role: "ASSISTANT",
  content: text,
  ...(reasoning && { reasoning }),
});

/** Its request repeats all the turns before it, so only what describes the answer is kept. */
function settled(turn) {
  const { answer } = turn;
  const input = { ...answer.variables.input, messages: [] };
  const status = isLive(answer) ? "DONE" : answer.status;
  return { ...turn, answer: { ...answer, status, variables: { input } } };
}

export class Conversation {
  turns = [];
  /** How many of the first turns the model is no longer sent. */
  forgotten = 0;
  changed = Date.now();

  constructor(name, redraw) {
    this.name = name;
    this.redraw = redraw;
    this.follower = new Follower((answer, worthSaving) => {
      this.turns = this.turns.with(-1, { ...this.last, answer });
      if (worthSaving) this.save();
      redraw();
    });
    this.load();
  }

  get last() {
    return this.turns.at(-1);
  }

  get live() {
    return isLive(this.last?.answer);
  }

  get showsPictures() {
    return this.turns.slice(this.forgotten).some(({ pictures }) => pictures?.length);
  }

  load() {
    Object.assign(this, load(this.name) ?? { turns: [] });
    this.#takeUp();
  }

  save() {
    const { turns, forgotten, changed } = this;
    save(this.name, turns.length ? { turns, forgotten, changed } : undefined);
  }

  set(turns) {
    Object.assign(this, { turns, changed: Date.now() });
    this.save();
    this.#takeUp();
  }

  #takeUp() {
    const answer = this.follower.follow(this.last?.answer);
    if (answer) this.turns = this.turns.with(-1, { ...this.last, answer });
    this.redraw();
  }

  /** The messages of the turns before `index`, and of `turn` if there is one. */
  messages(index, turn) {
    const turns = this.turns.slice(this.forgotten <= index ? this.forgotten : 0, index);
    const earlier = turns.flatMap((each, at) => {
      const reply = replyOf(each);
      // Templates want the roles to alternate, and a result for each call.
      const calls = (turns[at + 1] ?? turn)?.results && { toolCalls: reply.toolCalls };
      if (reply.text || calls) return [...asking(each), { ...assistant(reply), ...calls }];
      return each.results ? [...asking(each), assistant(reply)] : [];
    });
    const system = settings.system.trim();
    return [
      ...(system ? [{ role: "SYSTEM", content: system }] : []),
      ...earlier,
      ...(turn ? asking(turn) : []),
      ...(turn?.before ? [assistant(turn.before)] : []),
    ];
  }

  answerFor(index, turn) {
    const input = { messages: this.messages(index, turn), ...chosenInput(settings.coloured) };
    if (!turn.before) return chat(input);
    return chat({ ...input, responseFormat: undefined, continueFinalMessage: true });
  }

  /** Answers `turn` at `index`. What stood there becomes its earlier version. */
  ask(index, { question, pictures, results, before }) {
    const turn = { question, pictures, results, before };
    if (this.forgotten > index) this.forgotten = 0;
    turn.answer = this.answerFor(index, turn);
    const old = this.turns[index];
    if (old) {
      // Nothing is lost where the old turn lives on whole in the new one.
      const isSame = old === this.last && old.question === question && old.results === results;
      const isKept = isSame && (before || (old.answer.error && !replyOf(old).text));
      turn.versions = isKept ? old.versions : [...this.#versionsAt(index), null];
    }
    this.set([...this.turns.slice(0, index).map(settled), turn]);
  }

  showVersion(index, at) {
    const versions = this.#versionsAt(index);
    const [first, ...rest] = versions[at];
    this.set([
      ...this.turns.slice(0, index),
      { ...first, versions: versions.with(at, null) },
      ...rest,
    ]);
  }

  #versionsAt(index) {
    const [{ versions = [null], ...first }, ...rest] = this.turns.slice(index).map(settled);
    return versions.map((version) => version ?? [first, ...rest]);
  }

  /** Where the model's memory would start without its older half. A result needs its call. */
  get halfway() {
    const last = this.turns.length - 1;
    const starts = [...this.turns.keys()].filter(
      (at) => at > this.forgotten && !this.turns[at].results,
    );
    return starts.find((at) => 2 * at >= this.forgotten + last) ?? starts.at(-1);
  }
}
