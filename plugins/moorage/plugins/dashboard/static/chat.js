// The chat page. A conversation lives in this page alone, until it is reloaded.

import { explain, follow } from "./api.js";
import { button, byId, element, show } from "./dom.js";
import { Reply } from "./reply.js";

const THINKING = { true: true, false: false };
const [model, message, composer] = ["chat-model", "message", "composer"].map(byId);

let models = [];
let turns = [];
let images = []; // as data: URLs
let running = null;

const can = (capability) => models.find(({ name }) => name === model.value)?.details.capabilities.includes(capability) ?? false;

export function offerForChat(catalog, loaded) {
  const chosen = model.value;
  models = catalog.models.filter(({ details }) => details.capabilities.includes("completion"));
  // A model that has gone stays chosen: its next message says so, where another model would answer unasked.
  const names = [...new Set([...models.map(({ name }) => name), ...(chosen ? [chosen] : [])])].sort();
  show("chat-model", names.map((name) => Object.assign(element("option", name), { value: name })));
  model.value = chosen || (loaded.find(({ name }) => names.includes(name))?.name ?? names[0] ?? "");
  showControls();
}

function showControls() {
  byId("chat-think-field").hidden = !can("thinking");
  byId("attach").hidden = !can("vision");
  byId("stop").hidden = !running;
  Object.assign(byId("send"), { hidden: Boolean(running), disabled: !model.value });
  byId("composer-note").textContent = model.value ? "" : "There is no model to chat with. Pull one under Models.";
}

const picture = (src) => Object.assign(element("img"), { src, alt: "An attached image" });

function setImages(urls) {
  images = urls;
  const item = (url, at) => element("li", picture(url), button("button.minor", "Remove", () => setImages(images.toSpliced(at, 1))));
  byId("attachments").replaceChildren(...images.map(item));
}

function attach(files) {
  for (const file of [...files].filter(({ type }) => type.startsWith("image/"))) {
    const reader = new FileReader();
    reader.onload = () => setImages([...images, reader.result]);
    reader.readAsDataURL(file);
  }
}

function bodyOf(asked) {
  const [system, level] = [byId("chat-system").value.trim(), can("thinking") ? byId("chat-think").value : ""];
  const opening = system ? [{ role: "system", content: system }] : [];
  return { model: model.value, messages: [...opening, ...turns, asked], think: THINKING[level] ?? level };
}

async function say(content, attached) {
  const asked = { role: "user", content, images: attached.map((url) => url.slice(url.indexOf(",") + 1)) };
  const [reply, conversation, { signal }] = [new Reply(model.value), turns, (running = new AbortController())];
  byId("turns").append(element("li.asked", attached.map(picture), element("p", content)), reply.node);
  scrollTo(0, document.scrollingElement.scrollHeight);
  showControls();
  try {
    let finished = false;
    for await (const event of follow("chat", bodyOf(asked), signal)) finished = reply.take(event);
    if (!finished) throw new Error("the stream was cut");
  } catch (error) {
    if (!signal.aborted) {
      reply.fail(explain(error));
      return restore(content, attached);
    }
    reply.end(reply.text ? "stopped" : "stopped, and is left out of the conversation");
    if (!reply.text) return conversation === turns && restore(content, attached);
  } finally {
    running = null;
    showControls();
  }
  conversation.push(asked, { role: "assistant", content: reply.text, thinking: reply.thinking });
}

/** Puts a message that failed back, unless another has been begun. */
function restore(content, attached) {
  if (message.value || images.length) return;
  message.value = content;
  setImages(attached);
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const [content, attached] = [message.value.trim(), images];
  if (running || !model.value || !(content || attached.length)) return;
  message.value = "";
  setImages([]);
  say(content, attached);
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});
addEventListener("keydown", ({ key }) => key === "Escape" && running?.abort());
message.addEventListener("paste", ({ clipboardData }) => can("vision") && attach(clipboardData.files));
model.addEventListener("change", showControls);
byId("attach").addEventListener("click", () => byId("images").click());
byId("images").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = "";
});
byId("stop").addEventListener("click", () => running?.abort());
byId("chat-new").addEventListener("click", () => {
  running?.abort();
  turns = [];
  byId("turns").replaceChildren();
  message.focus();
});
