// Keeps the pages in step with the server. Each part is asked for by itself, so that none waits for another.

import { Refusal, ask, explain, forgetKey, hasKey, send, useKey } from "./api.js";
import { showCatalog } from "./catalog.js";
import { offerForChat, openChat } from "./chat.js";
import { byId, element, prose, show } from "./dom.js";
import { checkVerdict, hasVerdict, offerForPlans, withdrawVerdict } from "./fit.js";
import { addPages, turnPage } from "./pages.js";
import { doubtPulls, refreshPulls } from "./pulls.js";
import { showMachine } from "./views.js";

const POLL_MS = 1000;
const PATIENCE_MS = 4000;
const SURVEY_MS = { usual: 60_000, verdict: 4000 }; // a survey starts a process on the server, so it is done seldom
const main = document.querySelector("main");

/** An answer that is asked for again once it is old, or once `subject` has changed. */
class Watched {
  value = null;
  error = null;
  #asked = null;
  #answered = null;

  constructor(route) {
    this.route = route;
  }

  isCurrent = (subject) => this.#answered?.subject === subject;

  forget() {
    this.#asked = this.#answered = null;
  }

  async refresh(subject, lifeMs) {
    const last = this.#asked;
    if (last && (last.pending || (last.subject === subject && performance.now() - last.at < lifeMs))) return;
    const asked = (this.#asked = { subject, at: performance.now(), pending: true });
    try {
      [this.value, this.error] = [await ask(this.route), null];
      if (asked === this.#asked) this.#answered = asked;
    } catch (error) {
      [this.value, this.error] = [null, error];
    }
    asked.pending = false;
    draw();
  }
}

const survey = new Watched("devices");
const catalog = new Watched("catalog");
let caller = null; // whose page this is
let latest = null;

async function poll() {
  if (document.hidden) main.classList.add("stale");
  else await update().catch(showTrouble);
  if (byId("key-form").hidden) setTimeout(poll, POLL_MS);
}

async function update() {
  caller ??= await welcome();
  const since = performance.now();
  const response = await send("status", null, AbortSignal.timeout(PATIENCE_MS));
  const status = await response.json();
  const memory = JSON.stringify(status.models.map(({ placement }) => placement.devices));
  latest = { status, now: new Date(response.headers.get("date")), measured: survey.isCurrent(memory) };
  checkVerdict(status, since);
  survey.refresh(memory, hasVerdict() && byId("fit").checkVisibility() ? SURVEY_MS.verdict : SURVEY_MS.usual);
  catalog.refresh("", 10_000);
  if (caller.admin) refreshPulls();
  addPages();
  draw();
}

async function welcome() {
  const known = await ask("dashboard/caller", null, AbortSignal.timeout(PATIENCE_MS));
  await openChat(known.key);
  Object.assign(byId("change-key"), { hidden: !hasKey(), title: `This tab uses the key "${known.key}".` });
  return known;
}

function draw() {
  if (!latest) return;
  const { status, now, measured } = latest;
  const running = status.requests.filter((request) => request.running).length;
  if (status.problems.some(({ severity }) => severity === "fault")) showHealth("degraded", "bad");
  else showHealth(...(status.devices.length ? ["healthy", "good"] : ["starting", "quiet"]));
  showFigures(status.tokens_per_second.toFixed(1), running, status.requests.length - running);
  showMachine(status, now, measured);
  if (catalog.value) {
    showCatalog(catalog.value, status);
    offerForPlans(catalog.value);
    offerForChat(catalog.value, status.models);
  } else {
    show("catalog", [catalog.error ? element("p.bad", prose(explain(catalog.error))) : element("p.quiet", "Listing…")]);
  }
  byId("trouble").hidden = true;
  Object.assign(main, { hidden: false, className: "" });
}

function showFigures(...figures) {
  ["rate", "running", "queued"].forEach((id, at) => (byId(id).textContent = figures[at] ?? "–"));
}

function showHealth(word, tone) {
  const pill = byId("health");
  if (pill.textContent !== word) pill.textContent = word; // a screen reader announces each change
  pill.className = `pill ${tone}`;
}

function showTrouble(error) {
  // A key that is kept to another scope is as wrong here as an unknown one.
  const locked = error.status === 401 || (error.status === 403 && hasKey());
  const lost = error instanceof Refusal ? error.message : "The server does not answer, so what is shown may be out of date. Trying again.";
  const message = locked ? `Wrong key. ${error.status === 403 ? error.message : "The server did not accept it."}` : lost;
  latest = null;
  survey.forget();
  catalog.forget();
  withdrawVerdict("The server was lost since this was planned.");
  doubtPulls();
  showHealth(locked ? "locked" : "unreachable", "warn");
  showFigures();
  show("trouble", [element("span", prose(message))]);
  byId("trouble").hidden = locked && !hasKey();
  byId("key-form").hidden = !locked;
  main.className = "stale";
  if (locked) {
    main.hidden = byId("change-key").hidden = true;
    forgetKey();
    byId("key").focus();
  }
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  if (caller) location.reload(); // so that nothing of the last key's stays on the page
  else poll();
});
byId("change-key").addEventListener("click", () => {
  forgetKey();
  location.reload();
});
// A button's first click may put another in its place, which the second click of a double-click must not press.
addEventListener("click", (event) => {
  if (event.detail < 2 || !event.target.closest?.("button")) return;
  event.preventDefault();
  event.stopPropagation();
}, { capture: true });
document.addEventListener("pulled", () => catalog.forget());
addEventListener("hashchange", turnPage);
turnPage();
poll();
