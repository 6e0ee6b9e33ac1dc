// The API key or token, asked for when the server wants one.

import { find } from "./dom.js";

const KEY = "torchberry.credential";
const dialog = find("#sign-in");
const field = find("input", dialog);
let asking = null;

export function authorization() {
  const credential = sessionStorage.getItem(KEY);
  return credential ? { Authorization: `Bearer ${credential}` } : {};
}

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
    };
    find("#change-key").hidden = false;
    dialog.showModal();
  });
  return asking;
}
