"use strict";

const POLL_MS = 2000;
const PATIENCE_MS = 10000;
const TREND_POINTS = 30;
const SVG_TAGS = new Set(["svg", "polyline", "path", "rect", "text", "title", "svg:a"]);
const CLOSED_BY = {
  full: "were full",
  preferred_size: "had a preferred size",
  delay: "waited out the delay",
  shapes: "left requests of other shapes waiting",
  lengths: "left out requests that needed too much padding",
  none_waiting: "took all that was waiting",
};

const byId = (id) => document.getElementById(id);
const headers = JSON.parse(sessionStorage.getItem("despina-headers") ?? "{}");
let trends = new Map();
let report;
let timer;

// All that comes from the server goes through here, and so becomes a text node or an attribute's value.
function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg:", ""))
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// What is being selected for copying stays as it is, and so does the keyboard's place.
function show(id, ...children) {
  const node = byId(id);
  if (!getSelection().isCollapsed && node.contains(getSelection().anchorNode)) return;
  const links = () => [...node.querySelectorAll("a")];
  const focused = links().indexOf(document.activeElement);
  node.replaceChildren(...present(children));
  links()[focused]?.focus({ preventScroll: true });
}

const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
const percent = (share) => `${Math.round(100 * share)}%`;
const keyOf = (model) => `${model.name}:${model.version ?? ""}`;
const linkTo = (key) => `#${encodeURIComponent(key)}`;

function duration(seconds) {
  if (seconds < 0.001) return `${Math.round(seconds * 1e6)} µs`;
  return seconds < 1 ? `${number(seconds * 1000)} ms` : `${number(seconds)} s`;
}

function placement(model) {
  if (!model.instances) return "";
  if (model.steps.length) return `${model.steps.length} steps`;
  const counts = new Map();
  for (const { kind, gpu } of model.instances) {
    const place = gpu === null ? { CPU: "CPU", MODEL: "its own choice" }[kind] : `GPU ${gpu}`;
    counts.set(place, (counts.get(place) ?? 0) + 1);
  }
  const places = [...counts].map(([place, count]) => `${count} on ${place}`).join(", ") || "none";
  return model.worker_group ? `${places}, in group ${model.worker_group}` : places;
}

function withTrend(model, figure, format) {
  const values = trends.get(keyOf(model)).map((now) => now[figure] ?? 0);
  const top = Math.max(...values) || 1;
  const points = values.map((value, i) => `${60 - 2 * (values.length - 1 - i)},${17 - (16 * value) / top}`);
  const line = make("polyline", { points: points.join(" ") });
  const value = model.now[figure];
  return [
    values.some(Boolean) && make("svg", { class: "trend", width: 60, height: 18, "aria-hidden": true }, line),
    make("span", {}, value === null ? "–" : format(value)),
  ];
}

function modelRows(model, isChosen) {
  const cell = (content, isBad) => make("td", { class: isBad ? "figure bad" : "figure" }, content);
  const { now } = model;
  const figures = now
    ? [
        cell(withTrend(model, "requests_per_second", number)),
        cell(withTrend(model, "latency_seconds", duration)),
        cell(number(now.waiting)),
        cell(now.batch_size === null ? "–" : number(now.batch_size)),
        cell(number(now.failures_per_second), now.failures_per_second),
        cell(number(model.restarts), model.restarts),
      ]
    : make("td", { colspan: 6 });
  const name = now ? make("a", { href: linkTo(keyOf(model)) }, model.name) : model.name;
  const mood = { READY: "good", UNAVAILABLE: "bad" }[model.state] ?? "faint";
  return [
    make(
      "tr",
      { class: isChosen ? "chosen" : "" },
      make("td", {}, name, model.version && make("span", { class: "faint" }, ` v${model.version}`)),
      make("td", { class: mood }, model.state.toLowerCase().replace("_", " ")),
      make("td", {}, model.backend),
      make("td", {}, placement(model)),
      figures,
    ),
    model.reason && make("tr", { class: "reason" }, make("td", { colspan: 10 }, model.reason)),
  ];
}

function timeTable({ time, latency_seconds }) {
  const rows = time.map(({ part, seconds, model, count }) => {
    const bar = make("div", { class: `bar ${part}` });
    bar.style.width = `${(100 * seconds) / latency_seconds.mean}%`;
    const label = part === "call" ? `${number(count)} × ${model}` : (model ?? part);
    const figures = [duration(seconds), percent(seconds / latency_seconds.mean)];
    const cells = figures.map((text) => make("td", { class: "figure" }, text));
    return make("tr", {}, make("td", {}, label), cells, make("td", {}, bar));
  });
  return make("table", { class: "parts" }, rows);
}

// The model comes first. An ensemble's step follows those that feed it, and a BLS callee follows the model.
function pipelineNodes(model) {
  const called = (model.measured?.time ?? []).filter((part) => part.model);
  const steps = model.steps.length ? model.steps : called.map((part) => ({ model: part.model, after: [] }));
  const nodes = [{ name: model.name, note: model.backend, sources: [] }];
  for (const step of steps) {
    const part = called.find((each) => each.model === step.model);
    const note = part ? (part.part === "call" ? `${number(part.count)} × ` : "") + duration(part.seconds_each) : "";
    nodes.push({ name: step.model, note, sources: step.after.length ? step.after.map((each) => each + 1) : [0] });
  }
  const column = (node) => (node.column ??= 1 + Math.max(-1, ...node.sources.map((each) => column(nodes[each]))));
  const heights = [];
  for (const node of nodes) node.row = heights[column(node)] = (heights[node.column] ?? -1) + 1;
  return nodes;
}

function pipeline(model) {
  const nodes = pipelineNodes(model);
  if (nodes.length === 1) return null;
  const [width, height, across, down] = [120, 42, 152, 54];
  for (const node of nodes) [node.x, node.y] = [1 + node.column * across, 1 + node.row * down];
  const edges = nodes.map((to) =>
    to.sources.map((source) => {
      const from = nodes[source];
      const [x1, y1, x2, y2] = [from.x + width, from.y + height / 2, to.x, to.y + height / 2];
      // One that skips a column dips below the boxes between.
      const dip = to.column - from.column > 1 ? height : 0;
      return make("path", { d: `M${x1},${y1} C${x1 + 16},${y1 + dip} ${x2 - 16},${y2 + dip} ${x2},${y2} m-6,-4 l6,4 l-6,4` });
    }),
  );
  const boxes = nodes.map(({ name, note, x, y }) =>
    make(
      "svg:a",
      { href: linkTo(name) },
      make("title", {}, name),
      make("rect", { x, y, width, height, rx: 6 }),
      make("text", { x: x + width / 2, y: y + 18 }, name.length > 14 ? `${name.slice(0, 13)}…` : name),
      make("text", { x: x + width / 2, y: y + 34, class: "faint" }, note),
    ),
  );
  const right = Math.max(...nodes.map((node) => node.x)) + width + 1;
  const bottom = Math.max(...nodes.map((node) => node.y)) + down + 4;
  const size = { width: right, height: bottom, viewBox: `0 0 ${right} ${bottom}` };
  return [make("h3", {}, "Pipeline"), make("svg", { class: "graph", ...size }, edges, boxes)];
}

function detail(model) {
  const { measured } = model;
  const notes = [];
  if (measured?.requests) {
    const ago = measured.ended_seconds_ago > 5 ? `, ${duration(measured.ended_seconds_ago)} ago` : "";
    const { p50, p99 } = measured.latency_seconds;
    notes.push(`${number(measured.requests)} requests in ${duration(measured.seconds)}${ago}: median ${duration(p50)}, p99 ${duration(p99)}.`);
    if (measured.calls_overlap) notes.push("Calls overlap, and split the time between them.");
    const reasons = Object.entries(measured.batches_closed_by).filter(([, share]) => share >= 0.005);
    if (reasons.length) notes.push(`Of the batches, ${reasons.map(([why, share]) => `${percent(share)} ${CLOSED_BY[why]}`).join(", ")}.`);
  }
  return [
    make("h2", {}, `Where the time goes: ${model.name}`),
    make("p", {}, model.summary),
    measured && timeTable(measured),
    notes.map((note) => make("p", { class: "faint" }, note)),
    pipeline(model),
  ];
}

function adviceItem({ model, title, why, seconds_at_stake, failures_at_stake: failures, config }) {
  const stake = failures ? `${failures} failed request${failures > 1 ? "s" : ""}` : `${duration(seconds_at_stake)} a request`;
  const words = why.split("`").map((text, i) => (i % 2 ? make("code", {}, text) : text));
  const ago = report.models.findLast((each) => each.name === model && each.measured)?.measured.ended_seconds_ago;
  const age = ago > 5 ? ` Its last request ended ${duration(ago)} ago.` : "";
  return make(
    "article",
    {},
    make("h3", {}, make("a", { href: linkTo(model) }, model), `: ${title}`),
    make("p", {}, words, make("span", { class: "faint" }, ` At stake: ${stake}.${age}`)),
    config.map((each) => make("pre", {}, make("span", { class: "faint" }, `# ${each.model}/config.pbtxt\n`), each.lines)),
  );
}

// The one in the URL, or else the one that the first advice is for, or else the busiest.
function chosenModel() {
  const serving = report.models.filter((model) => model.now);
  const asked = serving.findLast((model) => [keyOf(model), model.name].map(linkTo).includes(location.hash));
  const load = (model) => (model.measured ? model.measured.requests * model.measured.latency_seconds.mean : 0);
  const advised = serving.findLast((model) => model.name === report.advice[0]?.model);
  return asked ?? advised ?? serving.sort((a, b) => load(b) - load(a))[0];
}

function render() {
  const { server, models, advice } = report;
  const chosen = chosenModel();
  show("server", `${server.version} · ${server.serving ? "serving" : "not serving"} · ${server.cores} cores`);
  show("models", models.map((model) => modelRows(model, model === chosen)));
  show("detail", chosen ? detail(chosen) : make("p", { class: "faint" }, "No model is loaded."));
  show("advice", advice.length ? advice.map(adviceItem) : make("p", { class: "faint" }, "Nothing stands out."));
}

async function fetchReport() {
  // Relative, since a proxy may put the server under a prefix.
  const url = location.pathname.replace(/ui\/?$/, "v2/explain");
  const response = await fetch(location.origin + url, { headers, cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

function askForHeader(problem) {
  byId("header-name").value = /header '([^':]+)'/.exec(problem)?.[1] ?? "X-API-Key";
  byId("header-value").value = "";
  byId("header-value").focus();
}

async function poll() {
  clearTimeout(timer);
  let problem;
  try {
    if (!document.hidden || !report) {
      report = await fetchReport();
      const extended = (model) => [...(trends.get(keyOf(model)) ?? []), model.now].slice(-TREND_POINTS);
      trends = new Map(report.models.filter((model) => model.now).map((model) => [keyOf(model), extended(model)]));
      render();
    }
  } catch (error) {
    problem = error;
  }
  const isRefused = [401, 403].includes(problem?.status);
  byId("problem").textContent = problem?.status ? problem.message : `The server does not answer (${problem?.message}).`;
  byId("problem").hidden = !problem;
  byId("access").hidden = !isRefused;
  document.querySelector("main").hidden = isRefused || !report;
  document.querySelector("main").classList.toggle("stale", Boolean(problem));
  if (isRefused) askForHeader(problem.message);
  else timer = setTimeout(poll, POLL_MS);
}

byId("access").addEventListener("submit", (event) => {
  event.preventDefault();
  headers[byId("header-name").value.toLowerCase()] = byId("header-value").value.trim();
  sessionStorage.setItem("despina-headers", JSON.stringify(headers));
  poll();
});
addEventListener("hashchange", () => report && render());
poll();
