// Builds elements. Strings always become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

/** A message, with what stands between backquotes set as code. */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", part) : part));

/** Leaves the page alone when nothing has changed, so that a selection survives the next poll. */
export function show(id, children) {
  const holder = byId(id);
  const same = holder.children.length === children.length && children.every((c, i) => c.isEqualNode(holder.children[i]));
  if (!same) holder.replaceChildren(...children);
}

export function bytes(count) {
  if (count >= 2 ** 30) return `${(count / 2 ** 30).toFixed(1)} GiB`;
  return count >= 2 ** 20 || !count ? `${Math.round(count / 2 ** 20)} MiB` : `${Math.round(count / 2 ** 10)} KiB`;
}

export const number = (count) => count.toLocaleString("en");
