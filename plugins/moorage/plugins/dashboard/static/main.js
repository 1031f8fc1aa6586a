// Keeps the page in step with the server.

import { Refusal, ask, hasKey, useKey } from "./api.js";
import { byId, prose, show } from "./dom.js";
import { offerModels, startForm } from "./fit.js";
import * as views from "./views.js";

const POLL_MS = 1000;
const SURVEY_MS = 60_000; // reading free memory starts a process on the server, so it is done seldom

let devices = [];
let surveyed = { at: -Infinity, memory: "" };

async function poll() {
  if (!document.hidden) {
    try {
      await update();
    } catch (error) {
      showTrouble(error);
    }
  }
  if (byId("key-form").hidden) setTimeout(poll, POLL_MS);
}

async function update() {
  let status = await ask("status");
  const memory = JSON.stringify(status.models.map(({ placement }) => placement.devices));
  if (memory !== surveyed.memory || performance.now() - surveyed.at > SURVEY_MS) {
    const [inventory, listing] = await Promise.all([ask("devices"), ask("models")]);
    surveyed = { at: performance.now(), memory };
    devices = inventory.devices;
    offerModels(listing.models);
    status = await ask("status");
  }
  showStatus(status);
}

function showStatus({ models, problems, requests, warnings, tokens_per_second: rate }) {
  const faults = problems.filter(({ severity }) => severity === "fault");
  const notices = problems.filter(({ severity }) => severity !== "fault");
  const degraded = faults.length > 0;
  const running = requests.filter((request) => request.running).length;
  showHealth(degraded ? "degraded" : "healthy", degraded ? "bad" : "good");
  byId("rate").textContent = rate.toFixed(1);
  byId("running").textContent = running;
  byId("queued").textContent = requests.length - running;
  byId("trouble").hidden = true;
  byId("problems-section").hidden = !problems.length;
  byId("warnings-section").hidden = !warnings.length;
  show("problems", [...faults, ...notices].map(views.problem));
  show("devices", devices.map((device) => views.device(device, models)));
  show("models", [views.modelTable(models)]);
  show("warnings", warnings.slice(0, 5).map(views.warning));
  Object.assign(document.querySelector("main"), { hidden: false, className: "" });
}

function showHealth(word, tone) {
  const pill = byId("health");
  if (pill.textContent !== word) pill.textContent = word; // a screen reader announces each change
  pill.className = `pill ${tone}`;
}

function showTrouble(error) {
  const locked = error.status === 401;
  const message = error instanceof Refusal ? error.message : "The server does not answer. Trying again.";
  showHealth(locked ? "locked" : "unreachable", "warn");
  byId("trouble").replaceChildren(...prose(locked ? "The server did not accept that key." : message));
  byId("trouble").hidden = locked && !hasKey();
  byId("key-form").hidden = !locked;
  document.querySelector("main").className = "stale";
  if (locked) byId("key").focus();
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  event.target.hidden = true;
  poll();
});
startForm(() => devices);
poll();
