// One reply of the chat: its thinking, its text, and what is known of how it was made.

import { element, number, prose, speed } from "./dom.js";
import { Markdown } from "./markdown.js";
import { where } from "./placement.js";

export class Reply {
  #placement = null;
  #frame = null;
  #thoughts = new Markdown((change) => this.#draw(change));
  #thought = Object.assign(element("details.thinking", element("summary", "Thinking"), this.#thoughts.node), { hidden: true, open: true });
  #body = new Markdown((change) => this.#draw(change));
  #notes = element("div");
  #facts = element("p.quiet.facts");

  constructor(model) {
    this.model = model;
    this.node = element("li.reply", this.#thought, this.#body.node, this.#notes, this.#facts);
    this.node.setAttribute("aria-busy", "true");
    this.#facts.textContent = `${model} · waiting…`;
  }

  get text() {
    return this.#body.text;
  }

  get thinking() {
    return this.#thoughts.text;
  }

  /** Gives true for the event that ends the reply. */
  take(event) {
    switch (event.type) {
      case "warning":
        this.#notes.append(element("p.warn", "Warning: ", prose(event.message)));
        break;
      case "started":
        this.#placement = event.placement;
        this.#facts.textContent = `${this.model} · running on ${where(event.placement)}…`;
        break;
      case "thinking":
        this.#thoughts.append(event.text);
        break;
      case "text":
        if (!this.text) this.#thought.open = false;
        this.#body.append(event.text);
        break;
      case "finished":
        this.end(...measures(event));
        return true;
    }
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      this.#draw();
    });
    return false;
  }

  async end(...facts) {
    const place = this.#placement ? [`ran on ${where(this.#placement)}`] : [];
    this.#facts.textContent = [this.model, ...place, ...facts].join(" · ");
    this.#draw();
    await Promise.all([this.#thoughts.end(), this.#body.end()]);
    this.node.removeAttribute("aria-busy");
  }

  fail(message) {
    this.#notes.append(Object.assign(element("p.bad", prose(message)), { role: "alert" }));
    this.end("failed, and is left out of the conversation");
  }

  /** Keeps the end of the reply in view, unless the reader has scrolled away from it. */
  #draw(change) {
    const page = document.scrollingElement;
    const follows = page.scrollHeight - page.scrollTop - page.clientHeight < 80;
    change?.();
    this.#thought.hidden = !this.thinking;
    this.#thoughts.showUnparsed();
    this.#body.showUnparsed();
    if (follows && this.node.checkVisibility()) page.scrollTop = page.scrollHeight;
  }
}

function measures({ reason, usage }) {
  const rate = usage.completion_seconds ? ` at ${speed(usage.completion_tokens / usage.completion_seconds)}` : "";
  return [
    `${number(usage.completion_tokens)} tokens${rate}`,
    `${number(usage.cached_tokens)} of ${number(usage.prompt_tokens)} prompt tokens cached`,
    usage.load_seconds >= 0.05 && `loaded in ${usage.load_seconds.toFixed(1)} s`,
    reason === "length" && "stopped at the length limit",
  ].filter(Boolean);
}
