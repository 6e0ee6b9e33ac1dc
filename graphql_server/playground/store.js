// What the page keeps in the browser. Tabs of one server share it, and hear of each other's changes.

const FORMAT = 1;

export function stored(name, empty, onChange = () => {}) {
  const key = `torchberry.${name}`;
  const read = () => {
    try {
      const { format, value } = JSON.parse(localStorage.getItem(key));
      if (format === FORMAT) return { ...structuredClone(empty), ...value };
    } catch {
      // Nothing is stored yet.
    }
    return structuredClone(empty);
  };
  const write = (replacer) => {
    try {
      localStorage.setItem(key, JSON.stringify({ format: FORMAT, value: store.value }, replacer));
      return true;
    } catch {
      return false;
    }
  };
  const store = {
    value: read(),
    // When storage is full, the text matters more than its probabilities.
    save: () => write() || write((field, value) => (field === "tokens" ? [] : value)),
  };
  addEventListener("storage", (event) => {
    if (event.key !== key) return;
    const before = store.value;
    store.value = read();
    onChange(before);
  });
  return store;
}

/** A text field keeps its draft through a reload, for this tab alone. */
export function keepDraft(field, name, first = "") {
  const key = `torchberry.draft.${name}`;
  field.value = sessionStorage.getItem(key) ?? first;
  addEventListener("pagehide", () => sessionStorage.setItem(key, field.value));
}
