// An example request for a model, and the body that carries one.

const VALUES = { BYTES: '"text"', BOOL: "false" };
// Far from the ids that clients count up, since a START would end a sequence that has the same. It fits an INT32.
const SEQUENCE_ID = 1e9 + Math.floor(Math.random() * 1e9);

export const elementsIn = (shape) => shape.reduce((count, size) => count * size, 1);

// `inputs` has every input, with one value as JSON text, and `isSent` for those that the example needs.
export function exampleRequest(name, version, { inputs, decoupled, sequence_id }) {
  const required = inputs.filter((input) => !input.optional);
  const sent = required.length ? required : [inputs.find((input) => input.name === "text_input") ?? inputs[0]];
  const model = `v2/models/${encodeURIComponent(name)}${version ? `/versions/${version}` : ""}`;
  const id = sequence_id === "string" ? `try-${SEQUENCE_ID}` : SEQUENCE_ID;
  return {
    path: `${model}/${decoupled ? "generate_stream" : "infer"}`,
    isStream: decoupled,
    inputs: inputs.map((input) => ({
      ...input,
      shape: input.shape.map(Math.abs),
      // generate_stream takes no shape, and lets only the last variable dimension grow.
      fixedAxes: decoupled ? [...input.shape.keys()].filter((axis) => axis !== input.shape.lastIndexOf(-1)) : [],
      value: VALUES[input.datatype] ?? "0",
      isSent: sent.includes(input),
    })),
    parameters: sequence_id ? { sequence_id: id, sequence_start: true, sequence_end: true } : {},
  };
}

// Returns the body as text. `data` spells an input's array and `literal` any other value, so it may be JSON or Python.
export function bodyOf({ isStream, inputs, parameters }, data, literal = JSON.stringify) {
  const sent = inputs.filter((input) => input.isSent);
  const given = Object.entries(parameters).map(([name, value]) => `${literal(name)}: ${literal(value)}`);
  const tensor = (input) =>
    `    {"name": ${literal(input.name)}, "datatype": "${input.datatype}", "shape": [${input.shape.join(", ")}], "data": ${data(input)}}`;
  const members = isStream
    ? [...sent.map((input) => `${literal(input.name)}: ${data(input)}`), ...given]
    : [`"inputs": [\n${sent.map(tensor).join(",\n")}\n  ]`, ...(given.length ? [`"parameters": {${given.join(", ")}}`] : [])];
  return `{\n  ${members.join(",\n  ")}\n}`;
}
