// The decoding controls, and the part of an input that they make.

import { element, find } from "./dom.js";
import { stored } from "./store.js";

const ALTERNATIVES = 5;

// A slider's field is sent only when it differs from `usual`, the server's default. That is
// null where each model has its own.
const slider = (label, min, max, step, usual, first = usual) => ({
  label,
  first,
  usual,
  range: { min, max, step },
});
const lines = (label, placeholder) => ({ label, first: "", placeholder, tag: "textarea" });

const GROUPS = {
  Sampling: {
    temperature: slider("Temperature", 0, 2, 0.05, null, 0.7),
    topP: slider("Top-p", 0.01, 1, 0.01, null, 0.95),
    topK: slider("Top-k", 0, 100, 1, null, 0),
    minP: slider("Min-p", 0, 1, 0.01, null, 0),
    beams: slider("Beams", 1, 8, 1, 1),
    seed: { label: "Seed", first: "", placeholder: "Random", tag: "input" },
  },
  Length: {
    maxTokens: slider("Max tokens", 1, 2048, 1, null, 256),
    minTokens: slider("Min tokens", 0, 2048, 1, 0),
    stop: lines("Stop at", "One text a line; \\n is a line break"),
  },
  Repetition: {
    repetitionPenalty: slider("Repetition penalty", 1, 2, 0.01, null, 1),
    frequencyPenalty: slider("Frequency penalty", -2, 2, 0.05, 0),
    presencePenalty: slider("Presence penalty", -2, 2, 0.05, 0),
    noRepeatNgram: slider("No repeated n-gram", 0, 10, 1, 0),
    badWords: lines("Never write", "One text a line"),
  },
  Format: {
    format: {
      label: "The answer is",
      first: "",
      tag: "select",
      options: { "": "Any text", jsonSchema: "JSON", regex: "A pattern", choices: "A choice" },
    },
    formatText: lines("Its form", ""),
  },
  Chat: {
    system: lines("System prompt", "The model's own"),
    coloured: {
      label: "Colour answers by probability",
      first: false,
      tag: "input",
      type: "checkbox",
    },
  },
};
const CONTROLS = Object.assign({}, ...Object.values(GROUPS));
const SAMPLING = ["temperature", "topP", "topK", "minP"];
const FORMAT_HINTS = {
  jsonSchema: "A JSON Schema. Empty allows any object.",
  regex: "A regular expression",
  choices: "One choice a line",
};
const FIRST = Object.fromEntries(
  Object.entries(CONTROLS).map(([name, each]) => [name, each.first]),
);

const form = find("#controls");
let onChange = () => {};

export const settings = stored("settings", { ...FIRST, model: "" }, () => fill());

const listOf = (text) =>
  text
    .split("\n")
    .filter(Boolean)
    .map((line) => line.replaceAll("\\n", "\n"));

/** The server refuses these together with beams or a format, so they are greyed out and not sent. */
function isOff(name) {
  const { beams, format } = settings.value;
  if (name === "formatText") return !format || beams > 1;
  if (beams > 1) return [...SAMPLING, "seed", "stop", "format"].includes(name);
  return name === "minTokens" && Boolean(format);
}

export function chosenInput(withProbabilities = false) {
  const { model, beams, seed, stop, badWords, format, formatText } = settings.value;
  const input = model ? { model } : {};
  for (const [name, { range, usual }] of Object.entries(CONTROLS)) {
    if (range && settings.value[name] !== usual) input[name] = settings.value[name];
  }
  if (beams > 1) input.beams = { width: beams };
  if (seed.trim()) input.seed = [seed.trim()];
  if (listOf(stop).length) input.stop = listOf(stop);
  if (listOf(badWords).length) input.badWords = listOf(badWords);
  if (format && !isOff("format")) {
    const jsonSchema = formatText.trim() || { type: "object" };
    const forms = { jsonSchema, regex: formatText.trim(), choices: listOf(formatText) };
    input.responseFormat = { [format]: forms[format] };
  }
  for (const name of Object.keys(input).filter(isOff)) delete input[name];
  return withProbabilities ? { ...input, logprobs: true, topLogprobs: ALTERNATIVES } : input;
}

function fill(except = null) {
  for (const field of form.querySelectorAll("[name]")) {
    const value = settings.value[field.name];
    if (field !== except) field[field.type === "checkbox" ? "checked" : "value"] = value;
    field.disabled = isOff(field.name);
    if (field.type === "range") {
      field.style.setProperty("--share", (field.value - field.min) / (field.max - field.min));
    }
  }
  form.elements.formatText.placeholder = FORMAT_HINTS[settings.value.format] ?? "";
  form.elements.formatText.parentNode.hidden = !settings.value.format;
  onChange();
}

function control(name, { label, range, tag, type, placeholder = "", options = {} }) {
  const title = element("span", {}, label);
  if (range) {
    const exact = { name, type: "number", step: range.step < 1 ? "any" : 1, ariaLabel: label };
    const rough = { name, type: "range", ...range, ariaLabel: `${label} slider` };
    return element("div.control", {}, title, element("input", exact), element("input", rough));
  }
  const choices = Object.entries(options).map(([value, text]) => new Option(text, value));
  const field = element(tag, { name, placeholder, ...(type && { type }) }, ...choices);
  return element("label.control", {}, title, field);
}

export function showControls(changed) {
  onChange = changed;
  const apply = (values, field) => {
    Object.assign(settings.value, values);
    settings.save();
    fill(field);
  };
  for (const [title, controls] of Object.entries(GROUPS)) {
    const fields = Object.entries(controls).map((entry) => control(...entry));
    form.append(element("fieldset", {}, element("legend", {}, title), ...fields));
  }
  form.append(
    element("button.quiet", { type: "button", onclick: () => apply(FIRST) }, "Reset all"),
  );
  form.onsubmit = (event) => event.preventDefault();
  form.onchange = () => fill();
  form.oninput = ({ target: field }) => {
    const value = {
      checkbox: field.checked,
      number: field.valueAsNumber,
      range: field.valueAsNumber,
    }[field.type];
    if (!Number.isNaN(value)) apply({ [field.name]: value ?? field.value }, field);
  };
  fill();
}
