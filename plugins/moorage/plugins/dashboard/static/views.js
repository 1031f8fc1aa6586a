// Turns what the server reports into elements.

import { bytes, element, number, prose } from "./dom.js";

const PARTS = { weights: "weights", kv: "KV", compute: "compute" };

const sizeOf = (use) => use.weights_bytes + use.kv_bytes + use.compute_bytes;
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
const breakdown = (use) => Object.entries(PARTS).map(([part, name]) => `${name} ${bytes(use[`${part}_bytes`])}`).join(", ");

function segment(selector, share, ...children) {
  const node = element(selector, ...children);
  node.style.width = `${100 * share}%`;
  return node;
}

/** `tenants` are `{name, use}`; `other` is what is neither theirs nor free. */
function bar(total, tenants, other) {
  const groups = tenants.map(({ name, use }) => {
    const parts = Object.keys(PARTS).map((part) => segment(`span.${part}`, use[`${part}_bytes`] / sizeOf(use)));
    return Object.assign(segment("span", sizeOf(use) / total, parts), { title: `${name}: ${breakdown(use)}` });
  });
  const node = element("div.bar", groups, other > total / 1000 ? segment("span.other", other / total) : null);
  node.setAttribute("aria-hidden", "true"); // the lines below it say the same
  return node;
}

export function device(found, models) {
  const tenants = models.flatMap(({ name, placement }) =>
    placement.devices.filter((use) => use.id === found.id && sizeOf(use)).map((use) => ({ name, use })),
  );
  const other = found.total_bytes - found.free_bytes - sum(tenants.map(({ use }) => sizeOf(use)));
  const causes = found.problems.map(({ code }) => code).filter((code) => code !== "worked_before");
  const verdict = found.usable
    ? element("span.good", `proved with ${found.backends.join(", ")}`)
    : element(found.wanted ? "span.bad" : "span.quiet", `unused: ${[...new Set(causes)].join(", ")}`);
  const free = element("span.quiet", `${bytes(found.free_bytes)} free of ${bytes(found.total_bytes)}`);
  return element(
    "li.card",
    element("div.title", element("strong", found.id), element("span", found.name), verdict, free),
    bar(found.total_bytes, tenants, other),
    tenants.map(({ name, use }) => element("p", name, " ", element("span.quiet", breakdown(use)))),
  );
}

export const problem = ({ code, message, remedy, severity }) =>
  element(
    `li.card.${severity}`,
    element("strong", code),
    element("p", prose(message)),
    element("p", element("strong", "Fix: "), prose(remedy)),
  );

export const warning = ({ model, client, count, message }) =>
  element("li", element("p", prose(message)), element("p.quiet", `${model} · ${client || "unnamed client"} · ${count}×`));

function where({ devices, gpu_layers: onGpus, layers, cpu_experts: experts }) {
  const names = devices.filter((use) => use.layers).map((use) => (use.id === "cpu" ? "CPU" : use.id));
  const note = experts ? `, experts of ${experts} on the CPU` : "";
  return `${names.join(" + ")} (${onGpus}/${layers} layers on GPUs${note})`;
}

function until(moment) {
  if (moment === null) return "forever";
  const minutes = (new Date(moment) - Date.now()) / 60_000;
  return minutes < 1 ? "under a minute" : minutes < 120 ? `${Math.round(minutes)} min` : `${Math.round(minutes / 60)} h`;
}

const COLUMNS = {
  Model: (model) => element("strong", model.name),
  "Runs on": (model) => where(model.placement),
  Memory: (model) => bytes(sum(model.placement.devices.map(sizeOf))),
  Context: (model) => number(model.placement.context),
  Requests: (model) => (model.running + model.waiting ? `${model.running} running, ${model.waiting} queued` : "idle"),
  Stays: (model) => until(model.expires_at),
};

export function modelTable(models) {
  if (!models.length) return element("p.quiet", "None. A model loads at its first request.");
  const cell = (model, [label, content]) => {
    const node = element("td", content(model));
    node.dataset.label = label;
    return node;
  };
  return element(
    "table",
    element("thead", element("tr", Object.keys(COLUMNS).map((label) => element("th", label)))),
    element("tbody", models.map((model) => element("tr", Object.entries(COLUMNS).map((column) => cell(model, column))))),
  );
}

function verdict(planned) {
  if (!planned.fits) return element("strong.bad", "It does not fit.");
  const whole = planned.gpu_layers === planned.layers && !planned.cpu_experts;
  return element(whole ? "strong.good" : "strong.warn", `It fits: ${where(planned)}.`);
}

export function plan(planned, devices) {
  const bars = planned.devices.filter(sizeOf).flatMap((use) => {
    const total = devices.find(({ id }) => id === use.id)?.total_bytes ?? sizeOf(use);
    const need = element("span.quiet", `${bytes(sizeOf(use))} of ${bytes(total)}`);
    return [
      element("div.title", element("strong", use.id), element("span.quiet", breakdown(use)), need),
      bar(Math.max(total, sizeOf(use)), [{ name: use.id, use }], 0),
    ];
  });
  const changes = planned.alternatives.map(({ change, gpu_layers: onGpus }) => {
    const keys = Object.entries(change).map(([key, value]) => `${key} = ${JSON.stringify(value)}`);
    return element("li", "With ", element("code", keys.join(", ")), `: ${onGpus}/${planned.layers} layers on GPUs.`);
  });
  const notes = [...planned.reasons.map((reason) => element("li", prose(reason))), ...changes];
  return [element("p", verdict(planned)), ...bars, element("ul", notes)];
}
