// Puts the page together, and keeps its list of models current.

import { chatView } from "./chat.js";
import { post, signedIn } from "./client.js";
import { completionView } from "./completion.js";
import { settings, showControls } from "./controls.js";
import { askForCredential, authorization } from "./credential.js";
import { find, oncePerFrame, setText, tabs } from "./dom.js";
import { requestPanel } from "./request.js";

const MODELS = { query: "{ models { name ready isDefault supportsChat } }" };
const RETRY_MS = 2000;

const picker = find("#model");
const notice = find("#notice");
let models = [];
let trouble = "";
let shown = location.hash === "#completion" ? "completion" : "chat";
let retry;

const redraw = oncePerFrame(() => {
  const chosen = ({ name, isDefault }) =>
    settings.value.model ? name === settings.value.model : isDefault;
  const model = models.find(chosen);
  picker.value = model?.name;
  find("#light").className = model?.ready && !trouble ? "ready" : "";
  const mute = shown === "chat" && model?.supportsChat === false;
  setText(notice, trouble || (mute ? `${model.name} has no chat template. Try Completion.` : ""));
  notice.hidden = !notice.textContent;
  views[shown].draw();
  showRequest(views[shown].operation());
});

const showRequest = requestPanel(find("#request"), redraw);
const views = {
  chat: chatView(find("#chat"), redraw),
  completion: completionView(find("#completion"), redraw),
};

async function readModels(ask = signedIn) {
  clearTimeout(retry);
  try {
    ({ models } = await ask(() => post(MODELS)));
    const names = [...new Set(models.map(({ name }) => name))];
    if (String(names) !== String([...picker.options].map(({ value }) => value))) {
      picker.replaceChildren(...names.map((name) => new Option(name, name)));
    }
    if (!names.includes(settings.value.model)) settings.value.model = "";
    trouble = models.some(({ ready }) => ready) ? "" : "No model is ready yet.";
  } catch (error) {
    trouble = error.message;
    if (error.code === "UNAUTHENTICATED") return redraw(); // asking again would not help
  }
  if (trouble) retry = setTimeout(readModels, RETRY_MS, quietly);
  redraw();
}

const quietly = (attempt) => attempt();

/** On a narrow screen the panel covers the page. */
function cover(covered) {
  document.body.classList.toggle("covered", covered);
  find("header").inert = find("main").inert = covered;
  find(covered ? "#panels [aria-selected=true]" : "#open-panel").focus();
}

const isCovered = () => document.body.classList.contains("covered");

picker.onchange = () => {
  const isDefault = models.some(({ name, isDefault }) => isDefault && name === picker.value);
  settings.value.model = isDefault ? "" : picker.value;
  settings.save();
  redraw();
};
find("#change-key").hidden = !authorization().Authorization;
find("#change-key").onclick = async () => {
  if (await askForCredential("Give the key or token to use from now on.")) readModels();
};
find("#open-panel").onclick = () => cover(true);
find("#close-panel").onclick = () => cover(false);
addEventListener("click", ({ target }) => target === document.body && isCovered() && cover(false));
matchMedia("(max-width: 900px)").onchange = () => isCovered() && cover(false);
addEventListener("keydown", ({ key, defaultPrevented, isComposing }) => {
  if (key !== "Escape" || defaultPrevented || isComposing || find("dialog[open]")) return;
  if (isCovered()) cover(false);
  else views[shown].stop();
});
addEventListener("focus", () => readModels(quietly));
find("main").oninput = redraw;

showControls(redraw);
tabs(find("#panels"))("controls");
tabs(find("#views"), (id) => {
  shown = id;
  history.replaceState(null, "", id === "chat" ? location.pathname : `#${id}`);
  redraw();
})(shown);
if (matchMedia("(pointer: fine)").matches) views[shown].field.focus();
readModels();
