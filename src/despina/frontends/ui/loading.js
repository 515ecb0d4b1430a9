// The button that loads a model in on-demand mode, by asking for its metadata as any client may.

import { byId, make } from "./dom.js";
import { askForHeader, call, needsHeader } from "./server.js";

const loading = new Set(); // of names
let refusal = null; // of the latest load, with its model's `name`

export function loadOffer({ name, condition, worst }) {
  const isLoading = loading.has(name) || condition === "loading";
  const title = condition === "failed" ? "Try to load it again" : "Load it";
  const isNews = refusal?.name === name && !worst.reason;
  return make(
    "div",
    { "data-key": "load" },
    make(
      "p",
      {},
      make("button", { "data-load": name, disabled: isLoading }, isLoading ? "Loading" : title),
      make("span", { class: "faint" }, " to see its inputs and outputs, and try it. Others may be evicted to make room."),
    ),
    isNews && make("pre", { class: "wraps bad" }, refusal.message),
  );
}

// Calls `refresh` when a load that the user has asked for begins, and when it ends.
export function onLoad(refresh) {
  async function load(name) {
    loading.add(name);
    refusal = null;
    refresh();
    const error = await call(`v2/models/${encodeURIComponent(name)}`).then(() => null, (caught) => caught);
    loading.delete(name);
    if (error && needsHeader(error)) askForHeader(error.message, () => load(name));
    else if (error) refusal = { name, message: error.message };
    refresh();
  }
  byId("overview").addEventListener("click", ({ target }) => target.dataset.load && load(target.dataset.load));
}
