// Making elements, and writing figures. Strings only ever become text nodes, so nothing from the server is markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Shows `text` in `node`, or hides the node if there is none. */
export function say(node, text) {
  if (node.textContent !== text) node.textContent = text;
  node.hidden = !text;
}

export function figure(value, decimals = 0, unit = "") {
  const digits = { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  return value == null ? "–" : value.toLocaleString("en-US", digits) + unit;
}

export const percent = (share) => figure(share == null ? null : 100 * share, 1, "%");
export const rate = (tokens) => figure(tokens, tokens < 1000 ? 1 : 0);
