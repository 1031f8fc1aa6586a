// The first page: problems, devices, loaded models and recent warnings.

import { byId, bytes, element, number, prose, show, table } from "./dom.js";
import { bar, breakdown, heldByOthers, holdersOf, sizeOf, sum, where } from "./placement.js";

const WARNINGS_SHOWN = 5;

/** `now` is the server's time. Until `measured`, the devices' free memory is from before the latest load. */
export function showMachine({ devices, models, loading, problems, warnings }, now, measured) {
  const gravestFirst = ["fault", "notice"].flatMap((kind) => problems.filter(({ severity }) => severity === kind));
  byId("problems-section").hidden = !problems.length;
  byId("warnings-section").hidden = !warnings.length;
  show("problems", gravestFirst.map(problem));
  show("devices", devices.length ? devices.map((each) => device(each, models, measured)) : [element("li.card.quiet", "Looking for devices…")]);
  show("loaded", loaded(models, loading, now));
  show("warnings", warnings.slice(0, WARNINGS_SHOWN).map(warning));
}

function device(found, models, measured) {
  const holders = holdersOf(found, models);
  const causes = found.problems.map(({ code }) => code).filter((code) => code !== "worked_before");
  const verdict = found.usable
    ? element("span.good", `proved with ${found.backends.join(", ")}`)
    : element(found.wanted ? "span.bad" : "span.quiet", `unused: ${[...new Set(causes)].join(", ")}`);
  const free = element("span.quiet", measured ? `${bytes(found.free_bytes)} free of ${bytes(found.total_bytes)}` : "reading free memory…");
  return element(
    "li.card",
    element("div.title", element("strong", found.id), element("span", found.name), verdict, free),
    bar(found.total_bytes, holders, measured ? heldByOthers(found, models) : 0),
    holders.map(({ name, use }) => element("p", name, " ", element("span.quiet", breakdown(use)))),
  );
}

const problem = ({ code, model, message, remedy, severity }) =>
  element(
    `li.card.${severity}`,
    element("strong", severity === "fault" ? "Fault: " : "Notice: ", code, model ? ` (${model})` : ""),
    element("p", prose(message)),
    element("p", element("strong", "Fix: "), prose(remedy)),
  );

const warning = ({ model, client, count, message }) =>
  element("li", element("p", prose(message)), element("p.quiet", `${model} · ${client || "unnamed client"} · ${count}×`));

function until(moment, now) {
  if (moment === null) return "forever";
  const minutes = (new Date(moment) - now) / 60_000;
  return minutes < 1 ? "under a minute" : minutes < 120 ? `${Math.round(minutes)} min` : `${Math.round(minutes / 60)} h`;
}

function kernels(all) {
  const groups = Map.groupBy(all, ({ by, detail }) => `${by === "moorage" ? "Moorage's" : "The engine's"} CPU kernels (${detail})`);
  return [...groups].map(([group, members]) => element("p.quiet", `${group}: ${members.map(({ work }) => work).join(", ")}`));
}

function loaded(models, loading, now) {
  if (!models.length && !loading.length) return [element("p.quiet", "None. A model loads at its first request.")];
  const columns = {
    Model: (model) => [element("strong", model.name), kernels(model.placement.kernels)],
    "Runs on": (model) => where(model.placement),
    Memory: ({ placement, shared_with: [first] }) =>
      first ? `shared with ${first}` : placement.devices.length ? bytes(sum(placement.devices.map(sizeOf))) : "unmeasured",
    Context: (model) => (model.placement.context ? number(model.placement.context) : "unknown"),
    Requests: (model) => (model.running + model.waiting ? `${model.running} running, ${model.waiting} queued` : "idle"),
    Stays: (model) => until(model.expires_at, now),
  };
  const underWay = loading.map(({ name, stage, seconds, waiting }) =>
    element("p", element("strong", name), " ", element("span.quiet", `${stage} for ${Math.round(seconds)} s, ${waiting} queued`)),
  );
  return [...(models.length ? [table(columns, models)] : []), ...underWay];
}
