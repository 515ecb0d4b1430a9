// Makes elements, and brings those on the page up to date.

const SVG_TAGS = new Set(["svg", "polyline"]);

export const byId = (id) => document.getElementById(id);

const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

// All that comes from the server goes through here, and so becomes a text node or an attribute's value.
export function make(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "share") node.style.width = `${100 * value}%`; // the page's policy forbids a style attribute
    else if (value || value === 0) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

export const faint = (...children) => make("p", { class: "faint" }, children);

// Gives an element these children, changing only what differs. So a selection, the focus and a click outlast a refresh.
export function show(id, ...children) {
  patchChildren(byId(id), make("div", {}, children));
}

// A child with a data-key continues the old one with that key, and any other the next old one of its kind.
function patchChildren(node, wanted) {
  const kindOf = (child) => `${child.nodeName} ${child.dataset?.key ?? ""}`;
  const unused = new Map();
  for (const child of node.childNodes) unused.set(kindOf(child), [...(unused.get(kindOf(child)) ?? []), child]);
  const children = [...wanted.childNodes].map((child) => {
    const old = unused.get(kindOf(child))?.shift();
    return old ? patch(old, child) : child;
  });
  for (const child of [...unused.values()].flat()) child.remove();
  children.forEach((child, position) => {
    if (node.childNodes[position] !== child) node.insertBefore(child, node.childNodes[position] ?? null);
  });
}

function patch(node, wanted) {
  if (node.isEqualNode(wanted)) return node;
  if (node instanceof Text) return Object.assign(node, { data: wanted.data });
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    if (name === "style") node.style.width = wanted.style.width;
    else if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, wanted);
  return node;
}
