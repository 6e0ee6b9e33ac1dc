// Small means of building the page. Strings only ever become text nodes.

export const find = (selector, within = document) => within.querySelector(selector);

export function element(spec, properties = {}, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  node.classList.add(...classes);
  node.append(...children);
  return node;
}

/** Writing the same text again would drop the reader's selection. */
export function setText(node, text) {
  const [only, more] = node.childNodes;
  if (only instanceof Text && !more && text.startsWith(only.data)) {
    if (text !== only.data) only.appendData(text.slice(only.length));
  } else node.textContent = text;
}

/** Keeps the end of `scroller` in view while `change` runs, unless the reader has scrolled away. */
export function keepingEnd(scroller, change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** Gives a function that asks for `draw` to run before the next paint. */
export function oncePerFrame(draw) {
  let asked = false;
  return () => {
    if (asked) return;
    asked = true;
    requestAnimationFrame(() => {
      asked = false;
      draw();
    });
  };
}

/** Gives a function that selects a tab by its panel's id. */
export function tabs(list, onSelect = () => {}) {
  const buttons = [...list.children];
  const panelOf = (button) => button.getAttribute("aria-controls");
  const select = (id) => {
    for (const button of buttons) {
      const chosen = panelOf(button) === id;
      button.ariaSelected = chosen;
      button.tabIndex = chosen ? 0 : -1;
      document.getElementById(panelOf(button)).hidden = !chosen;
    }
    onSelect(id);
  };
  buttons.forEach((button, index) => {
    button.onclick = () => select(panelOf(button));
    button.onkeydown = ({ key }) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (!step) return;
      const next = buttons.at((index + step) % buttons.length);
      next.focus();
      next.click();
    };
  });
  return select;
}

export async function copy(text, button) {
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else {
    // A page on plain HTTP, such as a phone's view of a laptop, has no clipboard object.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
  }
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), 1200);
}
