// The chat page: its settings, its turns, and the sending of a message.

import { explain, follow } from "./api.js";
import { followEnd, reveal } from "./attention.js";
import { draft, isEmpty, isSame, note, picture, setDraft, showImages } from "./composer.js";
import { button, byId, element, show } from "./dom.js";
import { Reply } from "./reply.js";
import { keep, openStorage } from "./storage.js";

const THINKING = { true: true, false: false };
const [model, think, system, message, composer] = ["chat-model", "chat-think", "chat-system", "message", "composer"].map(byId);
const showEnd = followEnd(byId("transcript"), byId("turns"));

const turns = new Map(); // by the time when each was sent: `{asked, reply, node}`
let models = null; // until the server has listed them
let running = null; // `{id, stop, blocks}`, where `blocks` says that another message waits for its end

const can = (capability) => models?.find(({ name }) => name === model.value)?.details.capabilities.includes(capability);
const inOrder = () => [...turns].sort(([a], [b]) => a - b).map(([, turn]) => turn);
const recordOf = (id) => ({ asked: turns.get(id).asked, reply: turns.get(id).reply.record() });

/** Brings back what this browser has kept for the API key that has this name. */
export const openChat = (keyName) =>
  openStorage(keyName, apply, (error) => {
    const cause = error?.name === "VersionError" ? "A newer Moorage has kept a chat here." : "This browser's storage is full or blocked.";
    show("storage-note", [element("p.warn", `${cause} A reload will lose this chat.`)]);
  });

function apply(id, value) {
  if (id === "draft") message.value = value ?? "";
  else if (id === "images") showImages(value ?? []);
  else if (id === "settings") {
    [think.value, system.value] = [value.think, value.system];
    offerModels(value.model);
  } else if (value) addTurn(id, value.asked, Reply.from(value.reply, () => retry(id)));
  else removeTurn(id);
  showControls();
}

const keepSettings = () => keep("settings", { model: model.value, think: think.value, system: system.value });

export function offerForChat(catalog, loaded) {
  models = catalog.models.filter(({ details }) => details.capabilities.includes("completion"));
  const usable = models.filter(({ problems }) => !problems.some(({ severity }) => severity === "fault")).map(({ name }) => name);
  offerModels(model.value || (loaded.find(({ name }) => usable.includes(name))?.name ?? usable.sort()[0] ?? ""));
  showControls();
}

/** A model that has gone stays chosen: its next message says so, where another model would answer unasked. */
function offerModels(chosen) {
  const names = [...new Set([...(models ?? []).map(({ name }) => name), chosen])].filter(Boolean).sort();
  show("chat-model", names.map((name) => Object.assign(element("option", name), { value: name })));
  model.value = chosen;
}

/** Why this message cannot be sent to the chosen model, if it cannot. */
function obstacle({ images }) {
  if (!model.value) return models ? "There is no model to chat with. Pull one under Models." : "Listing the models…";
  return images.length && can("vision") === false ? `${model.value} cannot see images. Choose a model that can, or remove them.` : "";
}

function showControls() {
  const problem = running?.blocks ? "Wait for this reply to end, or stop it." : obstacle(draft());
  byId("chat-think-field").hidden = !can("thinking");
  const options = [can("thinking") && think.value && `thinking ${think.selectedOptions[0].text}`, system.value.trim() && "a system prompt"];
  byId("chat-options").textContent = options.some(Boolean) ? `Options: ${options.filter(Boolean).join(", ")}` : "Options";
  byId("attach").hidden = !can("vision");
  byId("stop").hidden = !running;
  byId("send").ariaDisabled = Boolean(running || problem);
  byId("chat-clear").ariaDisabled = !turns.size;
  show("obstacle", problem ? [element("p.warn", problem)] : []);
}

function addTurn(id, asked, reply) {
  const node = element("li", element("div.asked", asked.images.map(picture), element("p", asked.content)), reply.node);
  removeTurn(id);
  turns.set(id, { asked, reply, node });
  const ordered = inOrder();
  byId("turns").insertBefore(node, ordered[ordered.indexOf(turns.get(id)) + 1]?.node ?? null);
}

function removeTurn(id) {
  if (running?.id === id) running.stop.abort();
  turns.get(id)?.node.remove();
  turns.delete(id);
}

function erase(id) {
  removeTurn(id);
  keep(id, null);
}

function bodyOf(asked, reply) {
  const earlier = inOrder().filter((turn) => turn.reply.counts);
  const isBlind = can("vision") === false;
  if (isBlind && earlier.some((turn) => turn.asked.images.length)) reply.warn(`${model.value} cannot see images, so it was not sent the earlier ones.`);
  const user = ({ content, images }) => ({ role: "user", content, images: isBlind ? [] : images.map((url) => url.slice(url.indexOf(",") + 1)) });
  const opening = system.value.trim() ? [{ role: "system", content: system.value.trim() }] : [];
  const history = earlier.flatMap((turn) => [user(turn.asked), { role: "assistant", content: turn.reply.text, thinking: turn.reply.thinking }]);
  const level = can("thinking") ? think.value : "";
  return { model: model.value, messages: [...opening, ...history, user(asked)], think: THINKING[level] ?? level };
}

function retry(id) {
  const { asked } = turns.get(id);
  if (obstacle(asked) && !obstacle(draft())) note(element("p.warn", obstacle(asked)));
  say(asked);
}

async function say(asked) {
  if (running) running.blocks = true;
  if (running || obstacle(asked)) return showControls();
  for (const [id, turn] of turns) if (!turn.reply.counts && isSame(turn.asked, asked)) erase(id);
  const [id, stop] = [Math.max(Date.now(), ...turns.keys()) + 1, new AbortController()];
  const reply = new Reply(model.value, () => retry(id));
  addTurn(id, asked, reply);
  running = { id, stop };
  keep(id, recordOf(id), { share: false });
  keepSettings();
  if (isSame(draft(), asked)) setDraft({});
  note();
  showControls();
  showEnd();
  try {
    let finished = false;
    for await (const event of follow("chat", bodyOf(asked, reply), stop.signal)) finished = reply.take(event);
    if (!finished) throw new Error("the stream was cut");
  } catch (error) {
    if (stop.signal.aborted) reply.stop();
    else reply.fail(explain(error));
  }
  running = null;
  if (turns.has(id)) {
    keep(id, recordOf(id));
    if (!reply.counts && isEmpty(draft())) setDraft(asked);
  }
  showControls();
  if (reply.alert) {
    showEnd(); // only now, since the message box has grown
    reveal(reply.alert);
  }
}

function clear() {
  if (!turns.size) return;
  const records = [...turns.keys()].map((id) => [id, recordOf(id)]);
  const undo = () => {
    for (const [id, record] of records) {
      apply(id, record);
      keep(id, record);
    }
    note();
    message.focus();
  };
  for (const [id] of records) erase(id);
  note(element("p.quiet", "The conversation is erased from this browser. ", button("button.minor", "Undo", undo)));
  showControls();
  message.focus();
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!isEmpty(draft())) say(draft());
});
composer.addEventListener("change", showControls);
for (const field of [model, think, system]) for (const react of [keepSettings, showControls]) field.addEventListener("input", react);
byId("chat-clear").addEventListener("click", clear);
byId("stop").addEventListener("click", () => {
  running?.stop.abort();
  message.focus();
});
addEventListener("keydown", ({ key, isComposing }) => key === "Escape" && !isComposing && location.hash === "#chat" && running?.stop.abort());
// A browser may drop what is written as a page closes, so a reply is also kept as it grows.
const keepRunning = (share) => turns.has(running?.id) && keep(running.id, recordOf(running.id), { share });
setInterval(() => keepRunning(false), 1000);
addEventListener("beforeunload", () => void keepRunning(true));
