// The form that sends a model an ordinary inference request, and shows the answer.

import { byId, make, show } from "./dom.js";
import { duration, number } from "./format.js";
import { bodyOf, elementsIn } from "./request.js";
import { askForHeader, call, needsHeader } from "./server.js";

const MOST_ELEMENTS = 5e6;
const MOST_SHOWN = 20000; // characters of an answer

let example = null;
let running = null; // the AbortController of the request that is under way

const field = (title, control) => make("label", { class: "faint" }, title, control);
const textBox = (name, text) => make("textarea", { name, rows: 1, spellcheck: "false" }, text);

function inputFields({ name, datatype, shape, value, optional, isSent }) {
  const choice = optional && make("input", { type: "checkbox", name: "sent", checked: isSent });
  return make(
    "fieldset",
    {},
    make("legend", {}, make("label", {}, choice, optional && " ", name), make("span", { class: "faint" }, ` ${datatype}`)),
    field("Shape", make("input", { name: "shape", value: shape.join(", ") })),
    field("Values", textBox("values", value)),
  );
}

// Shows the form for an example request, or hides it. What has been typed stays for as long as the example does.
export function showTrial(request) {
  byId("trial").hidden = !request;
  if (!request || JSON.stringify(request) === JSON.stringify(example)) return;
  example = request;
  running?.abort();
  const parameters = make("fieldset", {}, field("Parameters", textBox("parameters", JSON.stringify(request.parameters))));
  byId("trial-inputs").replaceChildren(...request.inputs.map(inputFields), parameters);
  show("answer");
}

function parsed(text, what) {
  try {
    return JSON.parse(text);
  } catch {
    throw new Error(`${what} must be written as in JSON, with any text in double quotes.`);
  }
}

// The values are sent as they were typed, since JavaScript would round a large integer.
function readInput(input, { elements }) {
  if (input.optional && !elements.sent.checked) return { ...input, isSent: false };
  const bare = (control) => control.value.trim().replace(/^\[(.*)\]$/s, "$1");
  const shape = parsed(`[${bare(elements.shape)}]`, `The shape of ${input.name}`);
  if (!shape.every((size) => Number.isInteger(size) && size >= 0)) throw new Error(`The shape of ${input.name} must be whole numbers, such as 1, 4.`);
  if (elementsIn(shape) > MOST_ELEMENTS) throw new Error(`${input.name} has over ${number(MOST_ELEMENTS)} elements; send it from a program.`);
  if (input.fixedAxes.some((axis) => shape[axis] !== input.shape[axis])) {
    throw new Error(`generate_stream can change only the last variable dimension of ${input.name}; send this shape over gRPC.`);
  }
  const text = bare(elements.values);
  const values = parsed(`[${text}]`, `The values of ${input.name}`);
  const fills = values.length === 1 && !Array.isArray(values[0]);
  return { ...input, isSent: true, shape, data: `[${fills ? Array(elementsIn(shape)).fill(text) : text}]` };
}

function readForm() {
  const fieldsets = byId("trial-inputs").children;
  const inputs = example.inputs.map((input, position) => readInput(input, fieldsets[position]));
  const parameters = parsed(byId("trial-form").elements.parameters.value || "{}", "The parameters") ?? {};
  return bodyOf({ ...example, inputs, parameters }, (input) => input.data);
}

async function send(signal) {
  const body = readForm();
  show("answer", make("p", { class: "faint" }, "Waiting for the answer."));
  const began = performance.now();
  const response = await call(example.path, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  const showAnswer = (note) => {
    const took = duration((performance.now() - began) / 1000);
    const mood = /^data: \{"error"/m.test(text) ? "bad" : "good";
    show("answer", make("p", { class: mood }, `${response.status} after ${took}${note}`), make("pre", { class: "wraps" }, text.slice(0, MOST_SHOWN)));
  };
  while (text.length <= MOST_SHOWN) {
    const { value, done } = await reader.read();
    if (done) return showAnswer("");
    text += value;
    showAnswer(", with more to come");
  }
  showAnswer(`; only the first ${number(MOST_SHOWN)} characters were read`);
  await reader.cancel();
}

async function submit() {
  if (running) return running.abort();
  const [{ signal }, sentFor] = [(running = new AbortController()), example];
  show("send", "Cancel");
  try {
    await send(signal);
  } catch (error) {
    const text = signal.aborted ? "Cancelled." : [error.status, error.message].filter(Boolean).join(": ");
    if (sentFor === example) show("answer", make("pre", { class: "wraps bad" }, text));
    if (needsHeader(error)) askForHeader(error.message, submit);
  }
  running = null;
  show("send", "Send");
}

byId("trial-form").addEventListener("submit", (event) => {
  event.preventDefault();
  submit();
});
