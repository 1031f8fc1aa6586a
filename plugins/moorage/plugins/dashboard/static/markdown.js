// Shows Markdown that is still arriving. The server parses it into a tree, so no text is ever read as HTML.

import { ask } from "./api.js";
import { copyButton, element, fill } from "./dom.js";

const PAUSE_MS = 100;
const PATIENCE_MS = 10_000;
// An unfinished block is parsed again only once it has grown by this share, which keeps the total cost linear.
const GROWTH = 1 / 32;
const OPEN_FENCE = /^(`{3,}|~{3,})[^`\n]*\n/;

export class Markdown {
  node = element("div.markdown");
  text = "";
  #settled = 0; // how many of the blocks are final
  #rest = ""; // the source of the others
  #unparsed = ""; // what has come since, which is shown as plain text meanwhile
  #plain = element("span.unparsed");
  #parsing = null;
  #ended = false;

  /** `change` is given a function that changes the elements, and calls it. */
  constructor(change) {
    this.change = change;
  }

  append(text) {
    this.text += text;
    this.#unparsed += text;
    // Not at once, since `end` may follow.
    this.#parsing ??= Promise.resolve().then(() => this.#catchUp()).finally(() => (this.#parsing = null));
  }

  /** Call it once a frame. */
  showUnparsed() {
    this.#plain.remove();
    if (!this.#unparsed) return;
    let last = this.node;
    while (last.lastChild?.matches?.(":not(a, em, strong, s, hr, :not(pre) > code)")) last = last.lastChild;
    this.#plain.textContent = this.#unparsed.trimEnd();
    last.append(this.#plain);
  }

  /** Parses the whole text once, since a link's definition may come anywhere in it. */
  async end() {
    this.#ended = true;
    await this.#parsing;
    const blocks = this.text && (await parse(this.text));
    if (blocks) this.#show(blocks, 0, this.#unparsed.length);
  }

  async #catchUp() {
    for (let more; !this.#ended && this.#isWorthParsing((more = this.#unparsed.trimEnd())); ) {
      const blocks = await parse(this.#rest + more);
      if (blocks) this.#show(blocks, this.#settled, more.length);
      else this.#ended = true;
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
  }

  #isWorthParsing(more) {
    // Code looks the same unparsed, so an open fence waits for what may close it.
    const fence = OPEN_FENCE.exec(this.#rest);
    if (fence && !(this.#rest + more).includes(fence[1], fence[0].length)) return false;
    return more.length > this.#rest.length * GROWTH;
  }

  #show({ nodes, settled, rest }, first, parsedLength) {
    [this.#settled, this.#rest, this.#unparsed] = [first + settled, rest, this.#unparsed.slice(parsedLength)];
    this.change(() => {
      this.#plain.remove();
      fill(this.node, nodes.map(build), first);
    });
  }
}

/** Gives null if the server refuses or does not answer. The text then stays plain. */
const parse = (text) => ask("dashboard/markdown", { text }, AbortSignal.timeout(PATIENCE_MS)).catch(() => null);

function build(node) {
  if (typeof node === "string") return node;
  const [tag, { language, href, start }, children] = node;
  if (tag === "pre") return codeBlock(language, element("code", children));
  const built = element(tag, children.map(build));
  if (href) Object.assign(built, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  if (start !== undefined) built.start = start;
  return tag === "table" ? element("div.scrolls", built) : built;
}

function codeBlock(language, code) {
  const copy = copyButton("Copy", (node) => node.closest("figure").querySelector("pre").textContent);
  return element("figure", element("figcaption", element("span.quiet", language), copy), element("pre", code));
}
