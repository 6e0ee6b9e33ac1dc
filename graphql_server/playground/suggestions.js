// What the schema allows at the caret of a query, or of its variables.

const TOKEN = /#.*|"""[^]*?(?:"""|$)|"(?:\\.|[^"\\\n])*"?|\.{3}|[$@]?\w+|[{}()[\]:=]/g;
const KEYWORDS = ["query", "mutation", "subscription", "fragment"].map((name) => ({ name }));
const BOOLEANS = [{ name: "true" }, { name: "false" }];
const CLOSING = ["}", ")", "]"];

const member = (members, name) => members.find((each) => each.name === name);
const valuesOf = (type) => (type?.name === "Boolean" ? BOOLEANS : (type?.enumValues ?? []));

/**
 * Each open bracket is a frame. One of `members` is named next, unless a `value` of some type is
 * due, as it always is in a list.
 */
function step(schema, stack, token, previous) {
  const frame = stack.at(-1);
  const { kind, members, last, value } = frame;
  const open = (kind, members, more) => stack.push({ kind, members, ...more });
  if (CLOSING.includes(token)) return stack.length > 1 && stack.pop();
  if (kind === "object" || kind === "list") {
    if (kind === "object") frame.value = token === ":" ? (schema.typeOf(last) ?? {}) : null;
    if (token === "{") open("object", value?.inputFields ?? []);
    else if (token === "[") open("list", [], { value });
    else if (!value && token !== ":") frame.last = member(members, token.replaceAll('"', ""));
  } else if (kind === "variables") return;
  else if (token === "{") {
    const type = frame.target ?? (kind === "document" ? schema.roots.get("query") : null);
    open("selection", type?.fields ?? []);
    frame.target = null;
  } else if (token === "(") {
    if (kind === "document") open("variables", []);
    else open("object", previous.startsWith("@") ? [] : (last?.args ?? []));
  } else if (previous === "on") frame.target = schema.types.get(token);
  else if (kind === "document") frame.target ??= schema.roots.get(token);
  else if (/^\w/.test(token)) {
    frame.last = member(members, token);
    frame.target = schema.typeOf(frame.last);
  }
}

function declared(schema, query) {
  return Array.from(query.matchAll(/\$(\w+)\s*:[\s[]*(\w+)/g), ([, name, type]) => {
    return { name, type: { name: type }, description: schema.types.get(type)?.description };
  });
}

/** `before` is the text up to the caret. With `query`, it is that query's variables. */
export function suggestionsAt(schema, before, query = null) {
  const inJson = query !== null;
  const tokens = [...before.matchAll(TOKEN)];
  const touching = tokens.at(-1)?.index + tokens.at(-1)?.[0].length === before.length;
  const typing = touching && /^[\w"#$@]/.test(tokens.at(-1)[0]) ? tokens.pop()[0] : "";
  const word = inJson ? typing.replace(/^"/, "") : typing;
  const outermost = inJson
    ? { kind: "list", value: { inputFields: declared(schema, query) } }
    : { kind: "document", members: KEYWORDS };
  const stack = [outermost];
  let previous = "";
  for (const [token] of tokens.filter(([token]) => !token.startsWith("#"))) {
    step(schema, stack, token, previous);
    previous = token;
  }
  const { kind, members, value } = stack.at(-1);
  const types = (...kinds) => [...schema.types.values()].filter(({ kind }) => kinds.includes(kind));
  let allowed = value || kind === "list" ? valuesOf(value) : members;
  if (kind === "variables" && ":[".includes(previous))
    allowed = types("INPUT_OBJECT", "ENUM", "SCALAR");
  else if (previous === "on") allowed = types("OBJECT", "INTERFACE", "UNION");
  else if (word.startsWith("$") && kind !== "variables") {
    allowed = declared(schema, before).map((each) => ({ ...each, name: `$${each.name}` }));
  }
  const matches = ({ name }) => name !== word && name.toLowerCase().startsWith(word.toLowerCase());
  const quoted = (each) => inJson && !BOOLEANS.includes(each);
  const options = allowed.filter(matches).map((each) => {
    const text = quoted(each) ? `"${each.name}"` : each.name;
    return { ...each, text: kind === "object" && !value ? `${text}: ` : text };
  });
  return { start: before.length - typing.length, word, options };
}
