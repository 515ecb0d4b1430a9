// The table of all models, with its search, filter and order.

import { byId, make, show } from "./dom.js";
import { bytes, counted, NONE, number, orNone, percent } from "./format.js";
import {
  CONDITIONS,
  conditionLabel,
  conditionText,
  failureText,
  hasProblem,
  latencyText,
  linkTo,
  placement,
  stuckText,
  sum,
  urgency,
} from "./models.js";

const PAGE_ROWS = 100;
const compareText = new Intl.Collator("en", { numeric: true }).compare;

// A figure's column, which sorts from the largest down.
const figure = (title, member, text, more) => ({ title, value: (model) => model[member], member, text, ...more });
const COLUMNS = [
  { title: "Model", class: "name", value: (model) => model.name, content: nameCell },
  { title: "State", class: "state", value: urgency, content: conditionLabel },
  { title: "Runs on", class: "place", value: (model) => placement(model.serving), content: (model) => model.serving.length > 0 && placement(model.serving) },
  figure("Requests/s", "rate", number, { hasTrend: true }),
  figure("Latency", "latency", null, { hasTrend: true, textOf: (model) => latencyText(model.latency, model.running) }),
  figure("Waiting", "waiting", number),
  figure("Batch", "batch", number),
  figure("Failed", "failed", percent, { isBad: true }),
  figure("Restarts", "restarts", number, { isBad: true }),
  figure("Memory", "memory", bytes),
  figure("GPU memory", "gpuMemory", bytes, { needsGpu: true }),
];
const FILTERS = {
  all: () => true,
  loaded: (model) => model.serving.length > 0,
  "with problems": hasProblem,
  ...Object.fromEntries(Object.keys(CONDITIONS).map((each) => [conditionText(each), (model) => model.condition === each])),
};

let order = { column: COLUMNS[1], sign: 1 };
let mostRows = PAGE_ROWS;
let positions = new Map(); // by key, as last shown
let latest = { models: [], chosen: null, memory: null };

function noteOf({ worst, versions, serving }) {
  const note = (mood, text) => make("div", { class: `note ${mood}`, title: text }, text);
  if (!hasProblem(worst)) {
    const shadow = versions.find((row) => row.shadow && hasProblem(row));
    if (shadow) return note("warn", `Its shadow, v${shadow.version}: ${conditionText(shadow.condition)}`);
    const advice = serving.find((row) => row.advice)?.advice;
    return advice && note("faint", `Advice: ${advice}`);
  }
  const texts = { stuck: () => stuckText(worst), failing: () => failureText(worst.latest_failure) };
  const text = texts[worst.condition]?.() ?? worst.reason;
  const label = versions.length > 1 && worst.version ? `v${worst.version}: ` : "";
  return text && note(CONDITIONS[worst.condition], label + text);
}

function nameCell(model) {
  const share = (row) => (row.shadow ? " shadow" : row.weight === null ? "" : ` ${percent(row.weight)}`);
  const versions = model.serving.map((row) => `v${row.version}${share(row)}`).join(" · ");
  return [make("a", { href: linkTo(model.key) }, model.name), make("span", { class: "faint" }, ` ${versions}`), noteOf(model)];
}

function trendLine(values) {
  const top = Math.max(...values);
  const points = top ? values.map((value, i) => `${60 - 2 * (values.length - 1 - i)},${17 - (16 * value) / top}`) : [];
  return make("svg", { class: "trend", width: 60, height: 18, "aria-hidden": true }, make("polyline", { points: points.join(" ") }));
}

function cell(column, model) {
  if (column.content) return make("td", { class: column.class }, column.content(model));
  const value = column.value(model);
  const text = column.textOf?.(model) ?? orNone(value, column.text);
  const classes = ["figure", column.isBad && value > 0 && "bad", text === NONE && "absent faint"].filter(Boolean);
  return make(
    "td",
    { class: classes.join(" "), "data-label": column.title },
    column.hasTrend && trendLine(model.trend.map((figures) => figures[column.member] ?? 0)),
    make("span", {}, text),
  );
}

function heading(column) {
  const sorted = column === order.column && (order.sign > 0 ? "ascending" : "descending");
  return make("th", { class: column.member && "figure", "aria-sort": sorted }, make("button", {}, column.title));
}

function compare(a, b) {
  const [first, second] = [a, b].map(order.column.value);
  const difference = typeof first === "string" ? compareText(first, second) : (first ?? -1) - (second ?? -1);
  const busyFirst = order.column.value === urgency && (b.rate > 0 || b.running > 0) - (a.rate > 0 || a.running > 0);
  return order.sign * difference || busyFirst || compareText(a.name, b.name);
}

// Rows keep their places under the mouse and under a selection, though their figures go on changing.
function isInUse() {
  const selection = getSelection();
  const isPointedAt = matchMedia("(hover: hover)").matches && byId("models").matches(":hover");
  return isPointedAt || (!selection.isCollapsed && byId("models").contains(selection.anchorNode));
}

function showControls(models, limited) {
  const current = byId("filter").value;
  const options = Object.entries(FILTERS).map(([name, passes], position) => {
    const count = models.filter(passes).length;
    const isOffered = count > 0 || position < 3 || name === current;
    return isOffered && make("option", { value: name, "data-key": name }, `${name} (${number(count)})`);
  });
  show("filter", options);
  const [memory, problems] = [sum(models, (model) => model.memory), models.filter(hasProblem).length];
  const loaded = `${number(models.filter(FILTERS.loaded).length)} of ${counted(models.length, "model")} loaded`;
  const use = limited ? ` · memory: ${bytes(limited.used_bytes)} of ${bytes(limited.limit_bytes)}` : memory && `, in ${bytes(memory)}`;
  show("totals", loaded, use, problems > 0 && make("span", { class: "bad" }, ` · ${number(problems)} with problems`));
}

// `memory` is the server's use and limit, in on-demand mode.
export function showList(models, chosen, memory, keepsOrder = isInUse()) {
  latest = { models, chosen, memory };
  showControls(models, memory);
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const isFound = (model) => words.every((word) => model.name.toLowerCase().includes(word));
  const found = models.filter(FILTERS[byId("filter").value]).filter(isFound).sort(compare);
  const place = (model) => positions.get(model.key) ?? positions.size;
  if (keepsOrder) found.sort((a, b) => place(a) - place(b));
  positions = new Map(found.map((model, position) => [model.key, position]));

  const hasGpu = models.some((model) => model.serving.some((row) => Object.keys(row.instances).some((each) => each.startsWith("GPU"))));
  const columns = COLUMNS.filter((column) => hasGpu || !column.needsGpu);
  const row = (model) =>
    make("tr", { "data-key": model.key, class: model === chosen && "chosen" }, columns.map((column) => cell(column, model)));
  show("columns", columns.map(heading));
  show("models", found.slice(0, mostRows).map(row));
  show("none", models.length ? "No model matches." : "There is no model.");
  show("more", `Show more (${number(Math.max(found.length - mostRows, 0))} left)`);
  byId("none").hidden = found.length > 0;
  byId("more").hidden = found.length <= mostRows;
}

function showAgain(rows = PAGE_ROWS) {
  mostRows = rows;
  showList(latest.models, latest.chosen, latest.memory, false);
}

byId("search").addEventListener("input", () => showAgain());
byId("filter").addEventListener("change", () => showAgain());
byId("more").addEventListener("click", () => showAgain(mostRows + PAGE_ROWS));
byId("columns").addEventListener("click", ({ target }) => {
  const column = COLUMNS.find(({ title }) => title === target.closest("th")?.textContent);
  if (!column) return;
  order = { column, sign: column === order.column ? -order.sign : column.member ? -1 : 1 };
  showAgain();
});
