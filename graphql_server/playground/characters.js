// Joins tokens into whole characters. Beyond Latin script, one character often takes several tokens.

const bytesOf = ({ bytes }) => Array.from(atob(bytes), (character) => character.charCodeAt(0));

/** `text` is null while the bytes end inside a character. `whole` has the characters before it. */
function joined(tokens) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const whole = decoder.decode(Uint8Array.from(tokens.flatMap(bytesOf)), { stream: true });
  const logprob = tokens.reduce((sum, token) => sum + token.logprob, 0);
  return { tokens, logprob, whole, text: decoder.decode() ? null : whole };
}

/** Adds to `pieces` the shortest runs of tokens that end where a character does. */
export function extendPieces(pieces, tokens) {
  let start = pieces.at(-1)?.end ?? 0;
  for (let end = start + 1; end <= tokens.length; end += 1) {
    const piece = joined(tokens.slice(start, end));
    if (piece.text === null) continue;
    pieces.push({ ...piece, start, end });
    start = end;
  }
  return pieces;
}

/** With a last piece for any tokens that end inside a character. */
export function withRest(pieces, tokens) {
  const start = pieces.at(-1)?.end ?? 0;
  if (start === tokens.length) return pieces;
  const rest = joined(tokens.slice(start));
  return [...pieces, { ...rest, text: rest.whole, start }];
}

/** An answer that is cut inside a character ends in a replacement character. */
export const withoutStump = (text) => text.replace(/\ufffd$/, "");

/** What could have stood in a piece's place, likeliest first: a branch at each of its tokens. */
export function rivalsOf({ tokens }) {
  const branches = tokens.flatMap(({ tokenId, alternatives }, index) =>
    (alternatives ?? [])
      .filter((other) => other.tokenId !== tokenId)
      .map((other) => joined([...tokens.slice(0, index), other])),
  );
  return branches.sort((a, b) => b.logprob - a.logprob);
}

/** A rival that ends inside a character, with the tokens that finish it, if they do. */
export const finished = (rival, more) => extendPieces([], [...rival.tokens, ...more])[0];
