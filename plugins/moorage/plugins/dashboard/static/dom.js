// Builds elements. Strings always become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const child of children.flat(Infinity)) if (child !== null) node.append(child);
  return node;
}

export const button = (selector, label, onclick) => Object.assign(element(selector, label), { type: "button", onclick });

/** A message, with what stands between backquotes set as code. */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", part) : part));

/** Replaces only the children that have changed, so that a selection or the focus survives the next poll. */
export function fill(holder, children, first = 0) {
  children.forEach((child, index) => {
    const old = holder.children[first + index];
    if (!old) holder.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (holder.children.length > first + children.length) holder.lastChild.remove();
}

export const show = (id, children) => fill(byId(id), children);

/** `columns` maps each heading to a function of a row. A narrow screen shows the headings inside the cells. */
export function table(columns, rows) {
  const cell = (row, [label, content]) => {
    const node = element("td", content(row));
    node.dataset.label = label;
    return node;
  };
  return element(
    "table.facts",
    element("thead", element("tr", Object.keys(columns).map((label) => element("th", label)))),
    element("tbody", rows.map((row) => element("tr", Object.entries(columns).map((column) => cell(row, column))))),
  );
}

export function bytes(count) {
  if (count >= 2 ** 30) return `${(count / 2 ** 30).toFixed(1)} GiB`;
  return count >= 2 ** 20 || !count ? `${Math.round(count / 2 ** 20)} MiB` : `${Math.round(count / 2 ** 10)} KiB`;
}

export const number = (count) => count.toLocaleString("en");
export const speed = (rate) => `${rate < 100 ? rate.toFixed(1) : number(Math.round(rate))} tokens/s`;
