// Downloads, each with its progress. The server runs them, so they outlast the page.

import { explain, send } from "./api.js";
import { reveal } from "./attention.js";
import { button, byId, bytes, canonical, element, keyed, prose, show } from "./dom.js";

const WATCHED = "moorage-pulls";
const PATIENCE_MS = 10_000;
const LOST = "The server no longer knows of this pull, perhaps because it was restarted. Retry resumes it.";

let listed = [];
let isCurrent = true;
let asking = null;
const refusals = new Map(); // by name, why a button of this page had no effect
// The names that this tab has seen running. One that the server has forgotten did not succeed.
const watched = new Set(JSON.parse(sessionStorage.getItem(WATCHED)));

const listingOf = (name) => listed.find(({ model }) => canonical(model) === canonical(name));
const cardOf = (name) => [...byId("pulls").children].find(({ dataset }) => dataset.key === canonical(name));
export const isPulling = (name) => listingOf(name)?.state === "running";

export const refreshPulls = () => asking ?? request("GET");
export const pull = (model) => act("POST", model);

async function act(method, model) {
  refusals.delete(model);
  await request(method, model);
  reveal(cardOf(model));
}

/** One at a time, so that an old list never replaces a newer one. */
function request(method, model) {
  const run = async () => {
    try {
      const answer = await send("pulls", model && { model }, AbortSignal.timeout(PATIENCE_MS), method);
      [listed, isCurrent] = [(await answer.json()).pulls, true];
    } catch (error) {
      isCurrent = false;
      if (model) refusals.set(model, explain(error));
    }
    draw();
    if (asking === queued) asking = null;
  };
  const queued = (asking = Promise.resolve(asking).then(run));
  return queued;
}

export function doubtPulls() {
  isCurrent = false;
  draw();
}

function draw() {
  const lost = [...new Set([...(isCurrent ? watched : []), ...refusals.keys()])].filter((model) => !listingOf(model));
  const unread = lost.filter((model) => !cardOf(model)?.querySelector(".bad"));
  show("pulls", [...listed, ...lost.map((model) => ({ model, state: "lost", warnings: [] }))].reverse().map(card));
  for (const { model, state } of listed) {
    if (state === "running") watched.add(model);
    else if (watched.delete(model)) {
      unread.push(model);
      document.dispatchEvent(new CustomEvent("pulled", { detail: model }));
    }
  }
  sessionStorage.setItem(WATCHED, JSON.stringify([...watched]));
  for (const model of unread) reveal(cardOf(model));
}

function card({ model, state, progress, warnings, error }) {
  const remove = () => {
    if (state !== "lost") return act("DELETE", model);
    for (const known of [watched, refusals]) known.delete(model);
    draw();
  };
  const refusal = refusals.get(model);
  const outcome = {
    running: () => (isCurrent ? steps(progress ?? { status: "Starting…" }) : element("p.warn", "The server does not answer, so this pull may have ended.")),
    succeeded: () => element("p.good", "Pulled."),
    cancelled: () => element("p.quiet", "Cancelled. Retry resumes it."),
    failed: () => element("p.bad", prose(error)),
    lost: () => (refusal ? null : element("p.bad", LOST)),
  }[state]();
  const buttons = [
    ["running", "succeeded"].includes(state) ? null : keyed("retry", button("button.minor", "Retry", () => pull(model))),
    keyed("remove", button("button.minor", state === "running" ? "Cancel" : "Dismiss", remove)),
  ];
  const notes = [refusal ? element("p.bad", prose(refusal)) : null, warnings.map((warning) => element("p.warn", "Warning: ", prose(warning)))];
  const report = Object.assign(element("div", outcome, notes), state === "running" ? {} : { role: "status" });
  return keyed(canonical(model), element("li.card", element("div.title", element("strong", model), element("span.buttons", buttons)), report));
}

function steps({ status, completed, total }) {
  const meter = Object.assign(element("progress"), total ? { max: total, value: completed } : {}, { ariaLabel: status });
  return [element("p.quiet", total ? `${status}: ${bytes(completed)} of ${bytes(total)}` : status), meter];
}
