// Where a request's time goes, and the graph of a pipeline.

import { faint, make } from "./dom.js";
import { counted, duration, number, percent } from "./format.js";
import { linkTo } from "./models.js";

const CLEAR_LEAD = 1.2; // how much longer than any other a step must take to be marked
const CLOSED_BY = {
  full: "were full",
  preferred_size: "had a preferred size",
  delay: "waited out the delay",
  shapes: "left requests of other shapes waiting",
  lengths: "left out requests that needed too much padding",
  none_waiting: "took all that was waiting",
};

function slowestOf(parts) {
  const [first, second] = parts.filter((part) => part.model).sort((a, b) => b.seconds - a.seconds);
  return second && first.seconds > CLEAR_LEAD * second.seconds ? first : null;
}

const versionOf = (step) => (step.version ? `v${step.version}` : "by weight");
const mark = () => make("b", { class: "warn" }, " slowest");

function timeTable({ time, latency_seconds }, steps) {
  const slowest = slowestOf(time);
  const rows = time.map((each) => {
    const { part, seconds, model, count, position } = each;
    const share = seconds / latency_seconds.mean;
    const labels = { call: () => `${number(count)} × ${model}`, step: () => `${position + 1}. ${model} ${versionOf(steps[position])}` };
    return make(
      "tr",
      { class: each === slowest && "slowest" },
      make("td", {}, labels[part]?.() ?? part, each === slowest && mark()),
      [duration(seconds), percent(share)].map((text) => make("td", { class: "figure" }, text)),
      make("td", {}, make("div", { class: `bar ${part}`, share })),
    );
  });
  return make("table", { class: "parts" }, rows);
}

// An ensemble's steps, or else the model and then its BLS callees. `after` has the positions of those that feed a node.
function pipelineNodes({ name, steps, measured }) {
  const called = (measured?.time ?? []).filter((part) => part.model);
  if (!steps.length) {
    const callees = called.map((part) => ({ model: part.model, after: [0], part, note: `${number(part.count)} × ${duration(part.seconds_each)}` }));
    return called.length ? [{ model: name, after: [] }, ...callees] : [];
  }
  return steps.map((step, position) => {
    const part = called.find((each) => each.position === position);
    const sources = step.after.length > 0 && `after ${step.after.map((each) => each + 1).join(", ")}`;
    const note = [versionOf(step), part && duration(part.seconds_each), sources].filter(Boolean).join(" · ");
    return { ...step, prefix: `${position + 1}. `, part, note };
  });
}

// The boxes are text that wraps, so a long pipeline takes more lines, and no smaller letters.
function pipeline(version) {
  const nodes = pipelineNodes(version);
  const slowest = slowestOf(version.measured?.time ?? []);
  const depth = (node) => (node.depth ??= 1 + Math.max(-1, ...node.after.map((each) => depth(nodes[each]))));
  const stages = [];
  for (const node of nodes) {
    const isSlowest = node.part === slowest;
    const link = make("a", { href: linkTo(node.model, node.version) }, node.model);
    const note = make("div", { class: "faint" }, node.note, isSlowest && mark());
    (stages[depth(node)] ??= []).push(make("div", { class: isSlowest ? "node slowest" : "node" }, node.prefix, link, note));
  }
  const graph = stages.map((boxes) => make("div", { class: "stage" }, make("div", {}, boxes)));
  return nodes.length > 0 && [make("h3", {}, "Pipeline"), make("div", { class: "graph" }, graph)];
}

function notes(measured) {
  const { requests, seconds, ended_seconds_ago: ago, latency_seconds: latency } = measured;
  const span = `${counted(requests, "request")} in ${duration(seconds)}${ago > 5 ? `, ${duration(ago)} ago` : ""}`;
  const reasons = Object.entries(measured.batches_closed_by).filter(([, share]) => share >= 0.005);
  return [
    faint(`${span}: median ${duration(latency.p50)}, p99 ${duration(latency.p99)}.`),
    measured.calls_overlap && faint("Calls overlap, and split the time between them."),
    reasons.length > 0 && faint(`Of the batches, ${reasons.map(([why, share]) => `${percent(share)} ${CLOSED_BY[why]}`).join(", ")}.`),
  ];
}

export function timing(version) {
  const { measured, steps } = version;
  return [
    make("h2", {}, "Where the time goes ", make("small", { class: "faint" }, `v${version.version}`)),
    make("p", {}, version.summary),
    measured?.requests > 0 && [timeTable(measured, steps), notes(measured)],
    pipeline(version),
  ];
}
