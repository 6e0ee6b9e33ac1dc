// The view of an app's own schema: a form for each field, whose result fills in as it is written.

import { Follower, errorOf, stateOf } from "./answer.js";
import { isLive, subscription } from "./client/index.js";
import { element, find, setText, stepper } from "./dom.js";
import { fieldsFor } from "./forms.js";
import { Markdown } from "./markdown.js";
import { spelled } from "./schema.js";
import { APP } from "./server.js";
import { drafts } from "./store.js";

const KEPT_RUNS = 20;
/** A type that holds itself is selected to this depth. */
const MAX_NESTING = 2;

/** GraphQL refuses one name for two types, so such fields of a union get aliases: Type__field. */
function clashesAmong(types) {
  const fields = types.flatMap(({ fields }) => fields);
  const clashes = (a) => fields.some((b) => a.name === b.name && spelled(a.type) !== spelled(b.type));
  return fields.filter(clashes);
}

function selectionOf(schema, type, path, aliased = []) {
  if (path.filter((name) => name === type.name).length >= MAX_NESTING) return null;
  const inner = (held, aliased) => selectionOf(schema, held, [...path, type.name], aliased);
  const variants = type.possibleTypes?.map(({ name }) => schema.types.get(name));
  const clashing = clashesAmong(variants ?? []);
  const fragment = (variant) => {
    const selection = inner(variant, clashing);
    return selection && `... on ${variant.name} ${selection}`;
  };
  const member = (field) => {
    const of = schema.typeOf(field);
    const name = (aliased.includes(field) ? `${type.name}__${field.name}: ` : "") + field.name;
    if (!of.fields && !of.possibleTypes) return name;
    const selection = inner(of);
    return selection && `${name} ${selection}`;
  };
  const parts = variants ? ["__typename", ...variants.map(fragment)] : type.fields.map(member);
  const lines = parts.filter(Boolean).join("\n");
  return lines && `{\n${lines.replace(/^/gm, "  ")}\n}`;
}

function documentOf(schema, field) {
  const declared = field.args.map(({ name, type, defaultValue }) => {
    return `$${name}: ${spelled(type)}${defaultValue === null ? "" : ` = ${defaultValue}`}`;
  });
  const given = field.args.map(({ name }) => `${name}: $${name}`);
  const selection = selectionOf(schema, schema.typeOf(field), []).replaceAll("\n", "\n  ");
  return `subscription (${declared.join(", ")}) {\n  ${field.name}(${given.join(", ")}) ${selection}\n}`;
}

function shown(value) {
  if (value === null || value === undefined) return element("span.caption", {}, "–");
  if (typeof value !== "object") return element("span", {}, String(value));
  if (Array.isArray(value))
    return element("ol", {}, ...value.map((each) => element("li", {}, shown(each))));
  const { __typename: type, ...fields } = value;
  const rows = Object.entries(fields).flatMap(([name, each]) => [
    element("dt", {}, name.replace(/^\w+?__/, "")),
    element("dd", {}, shown(each)),
  ]);
  const title = type ? element("strong", {}, type.replace(/^\w*?Partial/, "")) : "";
  return element("div", {}, title, element("dl", {}, ...rows));
}

function valueOf({ text, value, finishReason }) {
  if (value !== undefined) return shown(value);
  return finishReason === "STOP" && !text ? element("span.caption", {}, "The answer is empty.") : "";
}

function fieldForm(schema, field, redraw) {
  const [draftName, runsName] = [`app.${field.name}.form`, `app.${field.name}.runs`];
  const asked = field.args.filter(({ name }) => name !== "key");
  const fields = fieldsFor(schema, asked, drafts.get(draftName));
  const go = element("button.primary");
  const [state, error] = [element("span.state"), element("p.error", { role: "alert" })];
  const [markdown, value] = [new Markdown(), element("div.value")];
  const { description } = schema.roots.get("query").fields.find(({ name }) => name === field.name);
  let runs = drafts.get(runsName) ?? [];
  let recalled = null;
  let drawn;
  const steps = stepper("result", (index) => {
    recalled = index;
    redraw();
  });
  const node = element(
    "form.card.column",
    { ariaLabel: field.name },
    element("h2", {}, field.name),
    element("p.caption", {}, description ?? ""),
    fields.node,
    element("div.row", {}, go, state, steps.node),
    error,
    element("div.outcome", {}, markdown.node, value),
  );

  const isCancel = ({ name }) => /^cancel\w*Generation$/.test(name);
  const cancelField = schema.roots.get("mutation").fields.findLast(isCancel).name;
  const onChange = (answer, worthSaving) => {
    runs = runs.with(-1, answer);
    if (worthSaving) drafts.set(runsName, runs);
    redraw();
  };
  const follower = new Follower(onChange, APP.withDialog({ cancelField }));
  follower.follow(runs.at(-1));
  const operation = (showing) => subscription(documentOf(schema, field), fields.read(showing));

  node.oninput = () => drafts.set(draftName, fields.typed());
  node.onkeydown = ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey) && !isLive(runs.at(-1))) node.requestSubmit();
  };
  node.onsubmit = (event) => {
    event.preventDefault();
    if (isLive(runs.at(-1))) return follower.stop();
    const answer = operation(true);
    const wrong = find("[aria-invalid=true]", node);
    if (wrong) return wrong.focus();
    [runs, recalled] = [[...runs.filter(({ begun }) => begun).slice(1 - KEPT_RUNS), answer], null];
    drafts.set(runsName, runs);
    follower.follow(answer);
    redraw();
  };

  function draw() {
    const latest = runs.at(-1);
    setText(go, isLive(latest) ? "Stop" : "Run");
    go.classList.toggle("stop", isLive(latest));
    node.classList.toggle("live", isLive(latest));
    setText(state, latest ? stateOf(latest) : "");
    setText(error, errorOf(latest, "This input"));
    steps.draw(recalled ?? runs.length - 1, runs.length);
    const choice = runs.at(recalled ?? -1)?.choices[0];
    if (choice === drawn) return;
    drawn = choice;
    markdown.show(choice.text);
    value.replaceChildren(valueOf(choice));
  }
  return { node, draw, operation, follower, name: field.name };
}

export function appView(section, redraw) {
  let schema;
  let forms = [];
  let active;

  function build() {
    schema = APP.schema;
    for (const { follower } of forms) follower.follow(undefined);
    forms = schema.roots
      .get("subscription")
      .fields.map((field) => fieldForm(schema, field, redraw));
    find(".scroll", section).replaceChildren(...forms.map(({ node }) => node));
    for (const form of forms) {
      form.node.addEventListener("focusin", () => {
        active = form.name;
        redraw();
      });
    }
  }

  const current = () => forms.find(({ name }) => name === active) ?? forms[0];

  return {
    endpoint: APP,
    stop: () => current()?.follower.stop(),
    operation: () => current()?.operation(false) ?? { query: "", variables: {} },
    draw() {
      if (APP.schema !== schema) build();
      for (const form of forms) form.draw();
    },
  };
}
