// Calls the server, with the key and the other headers that the user has given.

import { byId } from "./dom.js";

const PATIENCE_MS = 10000;

// Found from this script's own address, since a proxy may put the server under a prefix.
export const ROOT = new URL("..", import.meta.url).href;

const STORED = `despina-headers ${ROOT}`; // one proxy may have several servers
const headers = JSON.parse(sessionStorage.getItem(STORED) ?? "{}");

export const headerNames = () => Object.keys(headers);

// The header that a refusal asks for.
export const headerIn = (refusal) => /header '([\w.-]+)'/.exec(refusal)?.[1] ?? "X-API-Key";

// Returns a successful response. An error has a `status` only if it is the server's own.
export async function call(path, options) {
  let response;
  try {
    response = await fetch(ROOT + path, { headers, cache: "no-store", ...options });
  } catch (error) {
    throw new Error(`The server does not answer (${error.message}).`);
  }
  if (response.ok) return response;
  const { status, statusText } = response;
  const { error } = (await response.json().catch(() => null)) ?? {};
  if (typeof error === "string") throw Object.assign(new Error(error), { status });
  throw new Error(`The server does not answer: a proxy in front of it says ${`${status} ${statusText}`.trim()}.`);
}

// Returns a JSON document that has this member, which a proxy's sign-in page has not.
export async function read(path, member) {
  const response = await call(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  const body = await response.json().catch(() => null);
  if (!body?.[member]) throw new Error("The answer is cut short, or is not the server's. If a proxy wants you to sign in, reload the page.");
  return body;
}

export const needsHeader = ({ status, message }) => status === 401 || (status === 403 && /header '/.test(message));

// Shows the form for the header that a refusal asks for, and calls `retry` once it has been filled in.
export function askForHeader(refusal, retry) {
  const name = headerIn(refusal);
  const what = name === "X-API-Key" ? "API key" : `value of the header ${name}`;
  const wasGiven = name.toLowerCase() in headers;
  byId("access-reason").textContent = wasGiven ? `That ${what} is wrong. Try again.` : `The server needs the ${what}.`;
  byId("access").hidden = false;
  byId("header-name").value = name;
  byId("header-value").value = "";
  byId("header-value").focus();
  byId("access").onsubmit = (event) => {
    event.preventDefault();
    headers[byId("header-name").value.toLowerCase()] = byId("header-value").value.trim();
    sessionStorage.setItem(STORED, JSON.stringify(headers));
    byId("access").hidden = true;
    retry();
  };
}
