// A model's inputs and outputs, and requests to copy.

import { byId, faint, make } from "./dom.js";
import { headerIn, headerNames, ROOT } from "./server.js";
import { curlSnippet, pythonSnippet, variableOf } from "./snippets.js";

function tensorRows(role, tensors) {
  return tensors.map(({ name, datatype, shape, optional }, position) => {
    const cells = [[make("code", {}, name), optional && make("span", { class: "faint" }, " optional")], datatype, `[${shape.join(", ")}]`];
    return make("tr", {}, make("th", {}, position === 0 && role), cells.map((cell) => make("td", {}, cell)));
  });
}

function snippet(title, text) {
  const heading = make("h3", {}, title, make("button", { "aria-label": `Copy the ${title} request` }, "Copy"));
  return make("div", { class: "snippet", "data-key": title }, heading, make("pre", {}, text));
}

// `refusal` is what an inference request with the page's headers would be told, if it lacks one.
export function calling({ inputs, outputs, max_batch_size, decoupled, sequence_id }, request, refusal) {
  const headers = [...new Set([...headerNames(), ...(refusal ? [headerIn(refusal).toLowerCase()] : [])])];
  const notes = [
    [...inputs, ...outputs].some(({ shape }) => shape.includes(-1)) && "-1 stands for any size.",
    max_batch_size > 0 && `The first dimension is the batch, and max_batch_size is ${max_batch_size}.`,
    sequence_id && "It takes sequences. The example is a whole sequence of one request.",
    decoupled && "It answers with a stream, so over HTTP it is called by generate_stream.",
    headers.length > 0 && `Set ${headers.map(variableOf).join(" and ")} before you run the examples.`,
  ];
  return [
    make("h2", {}, "How to call it"),
    make("table", { class: "tensors" }, tensorRows("Inputs", inputs), tensorRows("Outputs", outputs)),
    faint(notes.filter(Boolean).join(" ")),
    snippet("curl", curlSnippet(ROOT, request, headers)),
    snippet("Python", pythonSnippet(ROOT, request, headers)),
  ];
}

byId("calling").addEventListener("click", async ({ target }) => {
  if (!target.matches(".snippet button")) return;
  const code = target.closest(".snippet").querySelector("pre");
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    // A page that came over plain HTTP has no clipboard API.
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) return;
  }
  target.textContent = "Copied";
});
