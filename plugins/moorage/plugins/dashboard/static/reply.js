// One reply of the chat: its thinking, its text, and what is known of how it was made.

import { button, copyButton, element, number, prose, speed } from "./dom.js";
import { Markdown } from "./markdown.js";
import { where } from "./placement.js";

const LEFT_OUT = "and is left out of the conversation";

export class Reply {
  counts = false; // whether its turn is sent along with later messages
  alert = null;
  #retry;
  #warnings = [];
  #ending = null;
  #placement = null;
  #frame = null;
  #thoughts = new Markdown((change) => this.#draw(change));
  #thought = Object.assign(element("details.thinking", element("summary", "Thinking"), this.#thoughts.node), { hidden: true, open: true });
  #body = new Markdown((change) => this.#draw(change));
  #notes = element("div.notes");
  #facts = element("p.quiet.facts");

  constructor(model, retry) {
    [this.model, this.#retry] = [model, retry];
    this.node = element("div.reply", this.#thought, this.#body.node, this.#notes, element("footer", this.#facts));
    this.node.setAttribute("aria-busy", "true");
    this.#facts.textContent = `${model} · waiting…`;
  }

  /** The reply that `record()` described. */
  static from({ model, thinking, text, warnings, ending }, retry) {
    const reply = new Reply(model, retry);
    reply.#thoughts.append(thinking);
    reply.#body.append(text);
    reply.#thought.open = !text;
    for (const warning of warnings) reply.warn(warning);
    if (ending) reply.#end(ending);
    else reply.stop("cut off when its page was closed");
    return reply;
  }

  record() {
    return { model: this.model, thinking: this.thinking, text: this.text, warnings: this.#warnings, ending: this.#ending };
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
        this.warn(event.message);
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
        this.#end({ counts: true, facts: this.#describe(...measures(event)) });
        return true;
    }
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      this.#draw();
    });
    return false;
  }

  warn(message) {
    this.#warnings.push(message);
    this.#notes.append(element("p.warn", "Warning: ", prose(message)));
  }

  stop(how = "stopped") {
    this.#end({ counts: Boolean(this.text), facts: this.#describe(this.text ? how : `${how}, ${LEFT_OUT}`) });
  }

  fail(error) {
    this.#end({ counts: false, facts: this.#describe(`failed, ${LEFT_OUT}`), error });
  }

  #describe(...facts) {
    return [this.model, ...(this.#placement ? [`ran on ${where(this.#placement)}`] : []), ...facts].join(" · ");
  }

  async #end(ending) {
    [this.#ending, this.counts, this.#facts.textContent] = [ending, ending.counts, ending.facts];
    if (ending.error) this.#notes.append((this.alert = Object.assign(element("p.bad", prose(ending.error)), { role: "alert" })));
    if (!ending.counts) this.#facts.after(button("button.minor", "Retry", this.#retry));
    if (this.text) this.#facts.after(copyButton("Copy reply", () => this.text));
    this.#draw();
    await Promise.all([this.#thoughts.end(), this.#body.end()]);
    this.node.removeAttribute("aria-busy");
  }

  #draw(change) {
    change?.();
    this.#thought.hidden = !this.thinking;
    this.#thoughts.showUnparsed();
    this.#body.showUnparsed();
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
