// The server's two endpoints, and the API key or token, which is asked for when it wants one.

import { Client } from "./client/index.js";
import { find } from "./dom.js";

const KEY = "torchberry.credential";
const dialog = find("#sign-in");
const field = find("input", dialog);
let asking = null;

export const credential = () => sessionStorage.getItem(KEY);

const onUnauthenticated = ({ message }) =>
  askForCredential(credential() ? message : "Its operator can give you one.");

/** `quiet` is for what the page asks by itself, which must not open the dialog again and again. */
function endpoint(path) {
  const options = { url: new URL(`..${path}`, import.meta.url).href, credential };
  const withDialog = (more) => new Client({ ...options, onUnauthenticated, ...more });
  return { path, client: withDialog(), quiet: new Client(options), withDialog };
}

export const MAIN = endpoint("/graphql");
export const APP = endpoint("/app/graphql");

/** Resolves to whether one was given. Requests that fail together share one question. */
export function askForCredential(reason) {
  asking ??= new Promise((resolve) => {
    find("p", dialog).textContent = reason;
    dialog.returnValue = "";
    dialog.onclose = () => {
      const given = dialog.returnValue === "given";
      if (given) sessionStorage.setItem(KEY, field.value.trim().replace(/^bearer\s+/i, ""));
      field.value = "";
      asking = null;
      resolve(given);
      if (given) dispatchEvent(new Event("credential"));
    };
    find("#change-key").hidden = false;
    dialog.showModal();
  });
  return asking;
}
