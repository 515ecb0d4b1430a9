// Gathers the server's rows, one for each version, into models, and puts their states into words.

import { make } from "./dom.js";
import { counted, duration, NONE, orNone } from "./format.js";

const TREND_POINTS = 30;
// From the most urgent to the least, each with its colour.
export const CONDITIONS = {
  down: "bad",
  stuck: "bad",
  failing: "bad",
  failed: "bad",
  degraded: "warn",
  ready: "good",
  loading: "faint",
  unloading: "faint",
  evicted: "faint",
  unloaded: "faint",
  not_loaded: "faint",
};
const FAILURE_KINDS = {
  rejected: "The request was refused, since the model was overloaded.",
  canceled: "The request was cancelled.",
  backend: "The model, or its worker, failed on the request.",
  other: "The request was invalid, or could not be run or answered.",
};

export const urgency = ({ condition }) => Object.keys(CONDITIONS).indexOf(condition);
export const hasProblem = ({ condition }) => ["bad", "warn"].includes(CONDITIONS[condition]);
export const conditionText = (condition) => condition.replace("_", " ");
export const conditionLabel = ({ condition }) => make("span", { class: CONDITIONS[condition] }, conditionText(condition));
// With a slash first, since the browser would take a model called `search` for the element with that id.
export const linkTo = (key, version) => `#/${encodeURIComponent(key)}${version ? `/${version}` : ""}`;
export const failureText = ({ kind, cause, message }) => message ?? cause ?? FAILURE_KINDS[kind];
export const rateOf = ({ now }) => now.requests_per_second + now.failures_per_second;

export function sum(rows, valueOf) {
  const values = rows.map(valueOf).filter((value) => value !== null);
  return values.length ? values.reduce((a, b) => a + b) : null;
}

// Returns the models by key. Each takes over its trend from the `earlier` ones.
export function gather(rows, earlier) {
  const versions = new Map();
  for (const row of rows) versions.set(row.key, [...(versions.get(row.key) ?? []), row]);
  return new Map([...versions].map(([key, own]) => [key, combine(own, earlier.get(key)?.trend ?? [])]));
}

function combine(versions, trend) {
  const serving = versions.filter((row) => row.now);
  const answering = serving.some((row) => !row.shadow) ? serving.filter((row) => !row.shadow) : serving;
  // No client depends on a shadow, so its troubles are not the model's.
  const [worst] = [...versions].sort((a, b) => Boolean(a.shadow) - Boolean(b.shadow) || urgency(a) - urgency(b));
  const isPartlyWell = answering.length && hasProblem(worst) && !answering.includes(worst);
  const mean = (figure) => {
    const known = answering.filter(({ now }) => now[figure] !== null);
    const weight = sum(known, ({ now }) => now.requests_per_second);
    return weight ? sum(known, ({ now }) => now[figure] * now.requests_per_second) / weight : null;
  };
  const [requests, failures] = ["requests", "failures"].map((count) => sum(answering, ({ recent }) => recent[count]));
  const figures = {
    rate: sum(answering, rateOf),
    latency: mean("latency_seconds"),
    running: Math.max(0, ...answering.map(({ now }) => now.running_seconds)),
    waiting: sum(answering, ({ now }) => now.waiting),
    batch: mean("batch_size"),
    failed: requests + failures ? failures / (requests + failures) : null,
    restarts: sum(answering, (row) => row.restarts),
    memory: sum(serving, (row) => row.memory_bytes),
    gpuMemory: sum(serving, (row) => row.gpu_memory_bytes),
  };
  return {
    key: worst.key,
    name: worst.name,
    condition: isPartlyWell && !answering.some(hasProblem) ? "degraded" : worst.condition,
    worst,
    versions,
    serving,
    ...figures,
    trend: serving.length ? [...trend, figures].slice(-TREND_POINTS) : [],
  };
}

// A slow request that has yet to end is all that is known of the latency.
export const latencyText = (seconds, running) => (seconds === null && running >= 1 ? `> ${duration(running)}` : orNone(seconds, duration));

export function stuckText({ now, steps }) {
  if (steps) return "One of its steps has a batch that does not end.";
  return `A batch has been running for ${duration(now.running_seconds ?? 0)}, with ${counted(now.waiting, "request")} waiting.`;
}

// Says what some serving versions run on.
export function placement(serving) {
  const newest = serving.at(-1);
  if (!newest) return NONE;
  if (newest.steps) return `ensemble, ${counted(newest.steps, "step")}`;
  const counts = new Map();
  for (const [place, count] of serving.flatMap((row) => Object.entries(row.instances))) {
    counts.set(place, (counts.get(place) ?? 0) + count);
  }
  const places = [...counts].map(([place, count]) => `${count} on ${place === "MODEL" ? "its own choice" : place}`);
  const group = newest.worker_group && `in group ${newest.worker_group}`;
  return [newest.backend, places.join(", ") || "no instance", group].filter(Boolean).join(", ");
}
