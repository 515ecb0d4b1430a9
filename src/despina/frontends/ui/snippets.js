// A request as a curl command and as a Python program. They read secrets from the environment, and never hold them.

import { bodyOf, elementsIn } from "./request.js";

const MOST_WRITTEN = 16; // values of an input; the shell repeats one for a larger input
const GAP = "\0"; // JSON never has it bare

export const variableOf = (header) => `DESPINA_${header.replace(/^x-/i, "").replace(/\W/g, "_").toUpperCase()}`;

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const pythonLiteral = (value) => (typeof value === "boolean" ? (value ? "True" : "False") : JSON.stringify(value));

export function curlSnippet(root, request, headers) {
  const data = ({ shape, value }) => {
    const count = elementsIn(shape);
    if (count <= MOST_WRITTEN) return `[${Array(count).fill(value).join(", ")}]`;
    return `[${GAP}yes ${shellWord(value)} | head -n ${count} | paste -sd, -${GAP}]`;
  };
  const pieces = bodyOf(request, data).split(GAP);
  const words = [
    `curl -sS${request.isStream ? "N" : ""} ${shellWord(root + request.path)}`,
    "-H 'Content-Type: application/json'",
    ...headers.map((name) => `-H "${name}: $${variableOf(name)}"`),
  ];
  if (pieces.length === 1) return [...words, `-d ${shellWord(pieces[0])}`].join(" \\\n  ");
  // A large body is piped in, since an argument's length has a limit.
  const commands = pieces.map((piece, i) => (i % 2 ? piece : `printf %s ${shellWord(piece)}`));
  return `{\n${commands.join("\n")}\n} | ${[...words, "--data-binary @-"].join(" \\\n  ")}`;
}

export function pythonSnippet(root, request, headers) {
  const data = ({ shape, value }) => {
    const count = elementsIn(shape);
    return `[${pythonLiteral(JSON.parse(value))}]${count === 1 ? "" : ` * ${count}`}`;
  };
  const secrets = headers.map((name) => `, "${name}": os.environ["${variableOf(name)}"]`);
  const reading = request.isStream
    ? ["for line in response:", '    if line.startswith(b"data: "):', "        print(json.loads(line[6:]))"]
    : ["print(json.load(response))"];
  return [
    `import json, ${headers.length ? "os, " : ""}urllib.request`,
    "",
    `url = ${pythonLiteral(root + request.path)}`,
    `headers = {"Content-Type": "application/json"${secrets.join("")}}`,
    `body = ${bodyOf(request, data, pythonLiteral)}`,
    "request = urllib.request.Request(url, json.dumps(body).encode(), headers)",
    "try:",
    "    with urllib.request.urlopen(request) as response:",
    ...reading.map((line) => `        ${line}`),
    "except urllib.error.HTTPError as error:",
    "    raise SystemExit(error.read().decode())",
  ].join("\n");
}
