// Polls the server for the list of models and the detail of the chosen one, and has the other modules show them.

import { advice } from "./advice.js";
import { calling } from "./calling.js";
import { byId, faint, make, show } from "./dom.js";
import { counted } from "./format.js";
import { showList } from "./list.js";
import { onLoad } from "./loading.js";
import { gather, hasProblem, urgency } from "./models.js";
import { overview } from "./overview.js";
import { exampleRequest } from "./request.js";
import { askForHeader, needsHeader, read } from "./server.js";
import { timing } from "./timing.js";
import { showTrial } from "./trial.js";

const POLL_MS = 2000;

let models = new Map();
let defaultKey = null; // of the model that is shown while the address names none
let detail = null; // with the `key` of its model
let memory = null;
let heardAt = null;
let timer;

// The address is #/KEY or #/KEY/VERSION.
function asked() {
  const [key, version] = location.hash.replace(/^#\/?/, "").split("/");
  try {
    return { key: decodeURIComponent(key), version };
  } catch {
    return { key, version };
  }
}

// The model in the address. Without one it is the worst or else the busiest, and then stays the same.
function chosenModel() {
  const { key } = asked();
  const all = [...models.values()];
  if (key) return models.get(key) ?? all.find((model) => model.name === key);
  if (!models.has(defaultKey)) {
    const rank = (a, b) => urgency(a) - urgency(b) || b.rate * b.latency - a.rate * a.latency;
    defaultKey = all.sort(rank).find((model) => hasProblem(model) || model.serving.length)?.key;
  }
  return models.get(defaultKey);
}

// The version in the address, or else the newest of those with the largest weight.
function chosenVersion({ serving }) {
  const weight = (row) => (row.shadow ? -1 : (row.weight ?? 0));
  return serving.find((row) => row.version === asked().version) ?? [...serving].sort((a, b) => weight(a) - weight(b)).at(-1);
}

function showModel(model) {
  const own = model && detail?.key === model.key ? detail : null;
  const detailOf = (row) => own?.versions.find((each) => each.version === row.version);
  const row = model && chosenVersion(model);
  const version = row && detailOf(row)?.summary && detailOf(row);
  const spec = row && own?.interfaces[row.version];
  // A request that names a version would bypass a rollout's weights.
  const namesVersion = spec && model.serving.length > 1 && (row.version === asked().version || !row.weight);
  const request = spec && exampleRequest(model.name, namesVersion && row.version, spec);
  const missing = asked().key && faint(`The server lists no model called “${asked().key}”.`);
  show("overview", model ? overview(model, detailOf, row) : missing);
  show("timing", version && timing(version));
  show("advice", version && advice(model, version, own.advice));
  show("calling", spec && calling(spec, request, own.inference_refusal));
  showTrial(request);
}

function render() {
  const model = chosenModel();
  showList([...models.values()], model, memory);
  showModel(model);
}

async function readDetail() {
  const key = chosenModel()?.key;
  if (!key) return;
  // If this fails, the model has just gone, or the next poll says what is wrong.
  const body = await read(`v2/status/${encodeURIComponent(key)}`, "versions").catch(() => null);
  if (body && key === chosenModel()?.key) detail = { key, ...body };
}

async function refresh() {
  const { server, models: rows } = await read("v2/status", "models");
  models = gather(rows, models);
  memory = server.memory;
  heardAt = new Date();
  await readDetail();
  const state = make("span", { class: server.serving ? "good" : "warn" }, server.serving ? "serving" : "not serving");
  show("server", `${server.version} · `, state, ` · ${counted(server.cores, "core")}`);
  render();
}

async function poll() {
  clearTimeout(timer);
  if (document.hidden && heardAt) return;
  const problem = await refresh().catch((error) => error);
  const isRefused = Boolean(problem) && needsHeader(problem);
  const since = heardAt && ` · the figures are from ${heardAt.toLocaleTimeString()}`;
  if (problem) show("server", !isRefused && [make("span", { class: "bad" }, "not answering"), since]);
  show("problem", problem?.message);
  byId("problem").hidden = !problem || isRefused;
  document.querySelector("main").hidden = isRefused || !heardAt;
  document.querySelector("main").classList.toggle("stale", Boolean(problem));
  clearTimeout(timer); // of a poll that overlapped this one
  if (isRefused) askForHeader(problem.message, poll);
  else timer = setTimeout(poll, POLL_MS);
}

addEventListener("hashchange", async () => {
  render();
  await readDetail();
  render();
  byId("overview").scrollIntoView({ block: "nearest" });
});
document.addEventListener("visibilitychange", () => byId("access").hidden && poll());
onLoad(poll);
poll();
