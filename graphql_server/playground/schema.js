// An endpoint's schema, read by introspection.

const REFERENCE = `kind name ${"ofType { kind name ".repeat(6)}${"}".repeat(6)}`;
const INTROSPECTION = `{
  __schema {
    query: queryType { name } mutation: mutationType { name } subscription: subscriptionType { name }
    types {
      kind name description
      fields { name description type { ...Reference } args { ...Input } }
      inputFields { ...Input }
      enumValues { name description }
      possibleTypes { name }
    }
  }
}
fragment Input on __InputValue { name description defaultValue type { ...Reference } }
fragment Reference on __Type { ${REFERENCE} }`;

export const nullable = (type) => (type.kind === "NON_NULL" ? type.ofType : type);
export const nameOf = (type) => type.name ?? nameOf(type.ofType);
export const membersOf = (type) => type?.fields ?? type?.inputFields ?? type?.enumValues ?? [];

export function spelled({ kind, name, ofType }) {
  if (kind === "NON_NULL") return `${spelled(ofType)}!`;
  return kind === "LIST" ? `[${spelled(ofType)}]` : name;
}

/** Sets `endpoint.schema`, to a new object only if it has changed. */
export async function readSchema(endpoint) {
  const { __schema: whole } = await endpoint.quiet.request({ query: INTROSPECTION });
  const source = JSON.stringify(whole);
  if (source === endpoint.schema?.source) return;
  const { types: all, ...named } = whole;
  const isOwn = ({ name }) => !name.startsWith("_");
  const own = all.filter(isOwn).map((type) => ({ ...type, fields: type.fields?.filter(isOwn) }));
  const types = new Map(own.map((type) => [type.name, type]));
  const present = Object.entries(named).filter(([, type]) => type);
  const roots = new Map(present.map(([operation, { name }]) => [operation, types.get(name)]));
  const typeOf = (member) => member && types.get(nameOf(member.type));
  endpoint.schema = { source, types, roots, typeOf };
}
