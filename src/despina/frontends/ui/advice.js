// What would help the chosen model, and the models that it calls.

import { faint, make } from "./dom.js";
import { counted, duration } from "./format.js";
import { hasProblem, linkTo } from "./models.js";

function adviceItem({ model, kind, title, why, seconds_at_stake, failures_at_stake, config }) {
  const stake = failures_at_stake ? counted(failures_at_stake, "failed request") : `${duration(seconds_at_stake)} a request`;
  const words = why.split("`").map((text, i) => (i % 2 ? make("code", {}, text) : text));
  return make(
    "article",
    { "data-key": `${kind} ${model}` },
    make("h3", {}, make("a", { href: linkTo(model) }, model), `: ${title}`),
    make("p", {}, words, make("span", { class: "faint" }, ` At stake: ${stake}.`)),
    config.map((each) => make("pre", {}, make("span", { class: "faint" }, `# ${each.model}/config.pbtxt\n`), each.lines)),
  );
}

function whyNone(model, { measured, is_shadow }) {
  if (is_shadow) return "A shadow version gets no advice, since no client waits for it.";
  if (hasProblem(model)) return "There is no advice on speed. Look first at the problem above.";
  return measured?.enough_for_advice ? "Nothing stands out." : "Too few requests have been answered to tell.";
}

export function advice(model, version, all) {
  // The versions of a model share its config, so advice that several of them get is given once.
  const items = all.filter((item) => item === all.find((each) => each.model === item.model && each.kind === item.kind));
  return [make("h2", {}, "What would help"), items.length ? items.map(adviceItem) : faint(whyNone(model, version))];
}
