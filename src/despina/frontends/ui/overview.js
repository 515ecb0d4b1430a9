// The chosen model's troubles, and its versions side by side.

import { faint, make } from "./dom.js";
import { bytes, duration, NONE, number, orNone, percent } from "./format.js";
import { loadOffer } from "./loading.js";
import { CONDITIONS, conditionLabel, failureText, hasProblem, latencyText, linkTo, placement, rateOf, stuckText, sum } from "./models.js";

const NOT_SERVING = {
  not_loaded: "It is in the repository, and is not loaded. Looking at it here does not load it.",
  evicted: "It was unloaded to make room, or since it was idle. Its next request loads it again.",
  unloaded: "It was unloaded. Looking at it here does not load it.",
  loading: "It is loading.",
  unloading: "It is finishing its requests, and will then be unloaded.",
};

const WITHHELD =
  "The error's text may quote a client's data, so only an operator is shown it: " +
  "start the server with --http-restricted-api=statistics:HEADER=SECRET. The log has a model's exceptions.";

const outOf = (part, whole) => (whole ? `${number(part)} of ${number(whole)} (${percent(part / whole)})` : NONE);

// `detail` is the version's entry in the model's report, which has the whole reason.
function troubles(row, detail, hasOthers) {
  const label = hasOthers && row.version && `Version ${row.version}${row.shadow ? ", the shadow" : ""}: `;
  const heading = (text) => make("p", { class: CONDITIONS[row.condition] }, label, text);
  const quoted = (kind, text) => make("pre", { class: "wraps", "data-key": kind }, text);
  const reason = row.reason !== "unloaded" && row.reason && (detail?.reason ?? row.reason);
  const { latest_failure: failure, recent } = row;
  const about = { failed: "It failed to load.", down: "It cannot take requests.", degraded: "It serves, but not as it should." };
  return make(
    "div",
    { "data-key": row.version },
    row.condition === "stuck" && heading(stuckText(row)),
    about[row.condition] && heading(about[row.condition]),
    reason && quoted("reason", reason),
    failure && [
      make(
        "p",
        { class: hasProblem(row) ? "bad" : "faint" },
        label,
        `${outOf(recent.failures, recent.failures + recent.requests)} of its latest requests failed, the last `,
        `${duration(Math.max(failure.seconds_ago, 1))} ago:`,
      ),
      quoted("failure", failureText(failure)),
      !failure.message && faint(WITHHELD),
    ],
  );
}

function versionTable({ key, serving }, detailOf, chosen) {
  const traffic = sum(serving, (row) => (row.shadow ? null : rateOf(row)));
  const lines = {
    State: conditionLabel,
    "Runs on": (row) => placement([row]),
    Weight: (row) => (row.shadow ? "shadow" : orNone(row.weight, percent)),
    "Share of traffic": (row) => (row.shadow ? "a copy" : traffic ? percent(rateOf(row) / traffic) : NONE),
    "Requests/s": (row) => number(rateOf(row)),
    Failed: ({ recent }) => outOf(recent.failures, recent.failures + recent.requests),
    Latency: ({ now }) => latencyText(now.latency_seconds, now.running_seconds),
    p99: (row) => orNone(detailOf(row)?.measured?.latency_seconds.p99 || null, duration),
    Memory: (row) => orNone(row.memory_bytes, bytes),
    "GPU memory": (row) => orNone(row.gpu_memory_bytes, bytes),
    Disagreed: ({ shadow }) => orNone(shadow, () => outOf(shadow.disagreed, shadow.compared)),
    "Copies that failed": ({ shadow }) => orNone(shadow?.failed, number),
    "Copies dropped": ({ shadow }) => orNone(shadow?.dropped, number),
  };
  const classOf = (row) => (row === chosen ? "figure chosen" : "figure");
  const heads = serving.map((row) => make("th", { class: classOf(row) }, make("a", { href: linkTo(key, row.version) }, `v${row.version}`)));
  const rows = Object.entries(lines).map(([title, content]) => {
    const contents = serving.map(content);
    const cells = contents.map((each, position) => make("td", { class: classOf(serving[position]) }, each));
    return contents.some((each) => each !== NONE) && make("tr", { "data-key": title }, make("th", {}, title), cells);
  });
  return make("table", { class: "versions" }, make("tr", {}, make("th", {}, "Version"), heads), rows);
}

export function overview(model, detailOf, chosen) {
  const { name, versions, serving } = model;
  return [
    make("h2", {}, name, " ", make("small", {}, conditionLabel(model))),
    !serving.length && NOT_SERVING[model.condition] && faint(NOT_SERVING[model.condition]),
    serving.length === 1 && faint(`Version ${chosen.version}: ${placement(serving)}`),
    versions.map((row) => troubles(row, detailOf(row), versions.length > 1)),
    versions.some((row) => row.loads_on_demand) && loadOffer(model),
    serving.length > 1 && versionTable(model, detailOf, chosen),
  ];
}
