// The GraphQL of the current request, to edit, run and copy.

import { HTTP_URL, SOCKET_URL, signedIn, stream } from "./client.js";
import { authorization } from "./credential.js";
import { copy, element, find, oncePerFrame, setText } from "./dom.js";

const SYNTAX =
  /(?<name>"(?:\\.|[^"\\\n])*"(?=:))|(?<text>"(?:\\.|[^"\\\n])*")|(?<variable>\$\w+)|(?<number>-?\b\d[\d.e+-]*|\b(?:true|false|null)\b)|(?<keyword>\b(?:query|mutation|subscription|fragment)\b)|(?<mark>[{}()[\]:,!]+)|[^]\w*/g;
const MAX_COLOURED = 20000;

function colour(node, source) {
  if (source.length > MAX_COLOURED) return node.replaceChildren(source, "\n");
  const pieces = Array.from(source.matchAll(SYNTAX), ({ 0: piece, groups }) => {
    const kind = Object.keys(groups).find((name) => groups[name]);
    return kind ? element(`span.${kind}`, {}, piece) : piece;
  });
  node.replaceChildren(...pieces, "\n");
}

const pretty = (value) => JSON.stringify(value, null, 2);
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// A snippet names the credential, and never holds it.
const SNIPPETS = {
  javascript: ({ query, variables }, signed) => `import { createClient } from "graphql-ws";

const client = createClient({
  url: ${JSON.stringify(SOCKET_URL)},${signed ? "\n  connectionParams: { authorization: `Bearer ${API_KEY}` }," : ""}
});
const query = \`${query.replace(/[`\\]|\$\{/g, "\\$&")}\`;
const variables = ${pretty(variables)};

for await (const { data, errors } of client.iterate({ query, variables })) {
  console.log(errors ?? data);
}
`,
  curl: (operation, signed) =>
    [
      `curl -N ${shellQuoted(HTTP_URL)}`,
      "-H 'Content-Type: application/json' -H 'Accept: text/event-stream'",
      ...(signed ? ['-H "Authorization: Bearer $API_KEY"'] : []),
      `-d ${shellQuoted(JSON.stringify(operation))}`,
    ].join(" \\\n  "),
};

/** Gives a function that shows an operation, unless the user has edited the one shown. */
export function requestPanel(form, redraw) {
  const { query, variables, go, restore } = form.elements;
  const result = find(".result", form);
  let running = null;
  let outcome = {};

  function write(field, source) {
    if (field.value === source) return;
    field.value = source;
    colour(field.previousElementSibling, source);
  }

  function read() {
    try {
      return { query: query.value, variables: JSON.parse(variables.value.trim() || "{}") };
    } catch (error) {
      throw new Error(`The variables are not JSON. ${error.message}`);
    }
  }

  const drawOutcome = oncePerFrame(() => {
    const { events, texts = [], last } = outcome;
    result.hidden = !last;
    setText(go, running ? "Stop" : "Run");
    go.classList.toggle("stop", Boolean(running));
    setText(find("output", result), events > 1 ? `the last of ${events} events` : "");
    setText(find(".folded", result), texts.join("\n\n"));
    colour(find(".code", result), pretty(last ?? null));
  });

  function fail(error) {
    outcome.last = { errors: error.errors ?? [{ message: error.message }] };
    drawOutcome();
  }

  function take(data) {
    const { index = 0, offset, delta } = Object.values(data)[0] ?? {};
    if (typeof delta === "string")
      outcome.texts[index] = (outcome.texts[index] ?? "").slice(0, offset) + delta;
    outcome.events += 1;
    outcome.last = { data };
    drawOutcome();
  }

  form.oninput = ({ target }) => {
    restore.hidden = false;
    colour(target.previousElementSibling, target.value);
  };
  form.onkeydown = ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    running?.abort();
    // The button reads Stop meanwhile, but the keys always run what is written now.
    if (running && event.submitter) return;
    const own = new AbortController();
    running = own;
    outcome = { events: 0, texts: [] };
    drawOutcome();
    await signedIn(() => stream(read(), take, own.signal)).catch(fail);
    if (running === own) running = null;
    drawOutcome();
  };
  restore.onclick = () => {
    restore.hidden = true;
    query.focus();
    redraw();
  };
  for (const button of form.elements.copy) {
    const signed = () => Boolean(authorization().Authorization);
    const snippet = async () => SNIPPETS[button.value]?.(read(), signed()) ?? query.value;
    button.onclick = () => snippet().then((text) => copy(text, button), fail);
  }
  drawOutcome();

  return (operation) => {
    if (!restore.hidden) return;
    write(query, operation.query);
    write(variables, pretty(operation.variables));
  };
}
