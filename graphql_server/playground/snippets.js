// An operation as a program to copy. A snippet names the credential, and never holds it.

export const pretty = (value) => JSON.stringify(value, null, 2);
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

const AUTHORIZATION = "\n      Authorization: `Bearer ${process.env.API_KEY}`,";

export const SNIPPETS = {
  graphql: ({ query }) => query,

  javascript: ({ query, variables }, url, signed) => `// Node.js 20.19 or later, with no packages.
const query = \`${query.replace(/[`\\]|\$\{/g, "\\$&")}\`;
const variables = ${pretty(variables)};

async function main() {
  const response = await fetch(${JSON.stringify(url)}, {
    method: "POST",
    headers: {
      "Content-Type": "application/json",
      Accept: "text/event-stream",${signed ? AUTHORIZATION : ""}
    },
    body: JSON.stringify({ query, variables }),
  });
  if (!response.ok) throw new Error(await response.text());
  let rest = "";
  for await (const text of response.body.pipeThrough(new TextDecoderStream())) {
    const lines = (rest + text).split("\\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const { data, errors } = JSON.parse(line.slice(6));
      console.log(JSON.stringify(errors ?? data));
    }
  }
}

main();
`,

  // printf is built into the shell, so a picture does not overflow the command line.
  curl: (operation, url, signed) =>
    [
      `printf '%s' ${shellQuoted(JSON.stringify(operation))}`,
      `| curl -sSN ${shellQuoted(url)} --data-binary @-`,
      "-H 'Content-Type: application/json' -H 'Accept: text/event-stream'",
      ...(signed ? ['-H "Authorization: Bearer $API_KEY"'] : []),
    ].join(" \\\n  "),
};
