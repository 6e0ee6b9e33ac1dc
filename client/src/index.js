// The package's public names. index.d.ts describes them.

export { chat, completion, fold, isLive, retried, subscription } from "./answer.js";
export { Client } from "./client.js";
export { TorchberryError } from "./transport.js";
