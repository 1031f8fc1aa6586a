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

/** `textOf` is given the button. */
export const copyButton = (label, textOf) =>
  button("button.minor.copy", label, async ({ currentTarget: node }) => {
    node.textContent = (await copy(textOf(node))) ? "Copied" : "The browser refused";
    setTimeout(() => (node.textContent = label), 2000);
  });

/** A page that is served over plain HTTP to another machine has only the older way. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  const write = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  addEventListener("copy", write);
  const copied = document.execCommand("copy");
  removeEventListener("copy", write);
  return copied;
}

/** Models' names ignore case, and `:latest` is optional. */
export const canonical = (name) => name.trim().toLowerCase().replace(/:latest$/, "");

/** A message, with what stands between backquotes set as code. */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", part) : part));

/** Names a row, so that `fill` follows it as others come and go. */
export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

/** Changes the elements that are there to be like `children`, so that the focus, a selection and a click survive the next poll. */
export function fill(holder, children, first = 0) {
  const keyOf = (node) => `${node.nodeName} ${node.dataset?.key}`;
  const spare = Map.groupBy([...holder.childNodes].slice(first), keyOf);
  const nodes = children.map((child) => {
    const old = spare.get(keyOf(child))?.shift();
    return old ? update(old, child) : child;
  });
  for (const unused of [...spare.values()].flat()) unused.remove();
  nodes.forEach((node, index) => {
    const occupant = holder.childNodes[first + index] ?? null;
    if (node !== occupant) holder.insertBefore(node, occupant);
  });
}

function update(old, model) {
  if (old instanceof Text) return old.data === model.data ? old : Object.assign(old, { data: model.data });
  for (const name of old.getAttributeNames()) if (!model.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of model.attributes) {
    if (name === "style") old.style.cssText = value; // the page's policy forbids setting the attribute
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = model.onclick;
  fill(old, [...model.childNodes]);
  return old;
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
    element("tbody", rows.map((row) => keyed(row?.name ?? "", element("tr", Object.entries(columns).map((column) => cell(row, column)))))),
  );
}

export function bytes(count) {
  if (count >= 2 ** 30) return `${(count / 2 ** 30).toFixed(1)} GiB`;
  return count >= 2 ** 20 || !count ? `${Math.round(count / 2 ** 20)} MiB` : `${Math.round(count / 2 ** 10)} KiB`;
}

export const number = (count) => count.toLocaleString("en");
export const speed = (rate) => `${rate < 100 ? rate.toFixed(1) : number(Math.round(rate))} tokens/s`;
