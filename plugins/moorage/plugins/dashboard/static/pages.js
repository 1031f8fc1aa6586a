// The navigation, and the pages that other plugins add to it.

import { ask } from "./api.js";
import { revealWaiting } from "./attention.js";
import { element, table } from "./dom.js";

const nav = document.querySelector("nav");
const holderOf = (link) => document.querySelector(`[data-page="${link.hash.slice(1)}"]`);
const added = new Set();
let listing = null;

/** Call it once the server has accepted the key. It asks until it has had one answer. */
export function addPages() {
  listing ??= ask("dashboard/pages").then(addLinks, () => (listing = null));
}

function addLinks(pages) {
  for (const { name, title } of pages) {
    const [link, holder] = [Object.assign(element("a", title), { href: `#${name}` }), element("div")];
    holder.dataset.page = name;
    nav.lastElementChild.before(link);
    document.querySelector("main").append(holder);
    added.add(link);
  }
  turnPage();
}

export function turnPage() {
  const links = [...nav.querySelectorAll("a")];
  const current = links.find(({ hash }) => hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    holderOf(link).hidden = link !== current;
    if (added.has(link)) holderOf(link).replaceChildren();
  }
  if (added.has(current)) draw(current);
  revealWaiting(current);
}

/** A script is loaded only when its page is opened, and its fault is shown on that page. */
async function draw(link) {
  const page = element("section", element("h2", link.textContent));
  holderOf(link).append(page);
  try {
    const script = await import(`./pages/${link.hash.slice(1)}.js`);
    await script.default(page, { ask, element, table });
  } catch (error) {
    page.append(Object.assign(element("p.card.fault", `This page failed: ${error?.message ?? error}`), { role: "alert" }));
  }
}
