// The Vercel AI SDK's default provider, `openai()`, which finds the server in the environment.
// The scripted model gets only its name. The real one is small, so it is told to be greedy, and
// to make its one call.

import assert from "node:assert/strict";
import { Socket } from "node:net";
import { afterEach, test } from "node:test";

import { createOpenAI } from "@ai-sdk/openai";
import { Output, generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const FACTS = JSON.parse(process.env.FACTS);
const strays = [];
const connect = Socket.prototype.connect;
Socket.prototype.connect = function (...given) {
  const { host } = given.flat()[0];
  if (host === "127.0.0.1") return connect.apply(this, given);
  strays.push(host);
  throw new Error(`${host} is not under test`);
};
afterEach(() => assert.deepEqual(strays, []));

const modelAt = (url, name) => createOpenAI({ baseURL: `${url}/v1`, apiKey: "none" })(name);
const scripted = modelAt(FACTS.scripted_url, "scripted");
const real = { model: modelAt(FACTS.url, FACTS.chat_model), temperature: 0, maxOutputTokens: 60 };
const city = z.enum(["Paris", "Rome"]);
const weather = tool({
  description: "The weather in a city.",
  inputSchema: z.object({ city }),
  execute: ({ city }) => `Sunny in ${city}.`,
});
const loop = { prompt: "What is the weather in Paris?", tools: { weather }, stopWhen: stepCountIs(3) };

async function stream(options) {
  const result = streamText(options);
  const deltas = [];
  for await (const part of result.fullStream) {
    if (part.type === "error") throw part.error;
    if (part.type === "text-delta") deltas.push(part.text);
  }
  return { deltas, steps: await result.steps, result };
}

test("it completes a tool loop", async () => {
  const streamed = await stream({ model: scripted, ...loop });
  assert.equal(streamed.deltas.join(""), `I will look.${FACTS.transcript}`);
  for (const { steps } of [streamed, await generateText({ model: scripted, ...loop })]) {
    const [calling, last] = steps;
    assert.deepEqual([calling.finishReason, last.finishReason], ["tool-calls", "stop"]);
    assert.deepEqual([last.reasoningText, last.text], ["Let me think.", FACTS.transcript]);
    assert.equal(last.usage.inputTokenDetails.cacheReadTokens, 4);
    assert.equal(last.usage.outputTokenDetails.reasoningTokens, 2);
  }
});

test("a second turn holds the first, with or without `store`", async () => {
  for (const providerOptions of [undefined, { openai: { store: false } }]) {
    const messages = [{ role: "user", content: "One" }];
    const { steps } = await stream({ model: scripted, messages, providerOptions });
    messages.push(...steps[0].response.messages, { role: "user", content: "Two" });
    const { deltas } = await stream({ model: scripted, messages, providerOptions });
    assert.equal(deltas.join(""), "user: One\nassistant: [Let me think.] user: One\nuser: Two");
  }
});

test("it runs a real model", async () => {
  const { deltas } = await stream({ ...real, prompt: "Hi" });
  assert.ok(deltas.length > 1);
  assert.equal(deltas.join(""), FACTS.greeting);

  const output = Output.object({ schema: z.object({ city }) });
  const place = await generateText({ ...real, output, prompt: "Name the capital of France." });
  assert.ok(city.options.includes(place.output.city));

  const named = { type: "tool", toolName: "weather" };
  const prepareStep = ({ stepNumber }) => ({ toolChoice: stepNumber ? "none" : named });
  const [calling, last] = (await stream({ ...real, ...loop, prepareStep })).steps;
  assert.match(calling.toolResults[0].output, /^Sunny in/);
  assert.ok(last.text);
});
