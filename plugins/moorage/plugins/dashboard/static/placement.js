// Where a model is, or would be: in words, and as bars of memory.

import { bytes, element } from "./dom.js";

const PARTS = { weights: "weights", kv: "KV", compute: "compute", other: "measured from outside" };

export const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
export const sizeOf = (use) => sum(Object.keys(PARTS).map((part) => use[`${part}_bytes`]));

export const breakdown = (use) =>
  Object.entries(PARTS)
    .filter(([part]) => use[`${part}_bytes`])
    .map(([part, name]) => `${name} ${bytes(use[`${part}_bytes`])}`)
    .join(", ");

export function where({ devices, gpu_layers: onGpus, layers, cpu_experts: experts, unmeasured }) {
  if (unmeasured) return "another program";
  if (!onGpus) return "CPU";
  const names = devices.filter((use) => use.layers).map((use) => (use.id === "cpu" ? "CPU" : use.id));
  if (devices.some((use) => use.other_bytes)) return names.join(" + ");
  const note = experts ? `, experts of ${experts} on the CPU` : "";
  return `${names.join(" + ")} (${onGpus}/${layers} layers on GPUs${note})`;
}

/** The loaded models' parts of a device, as `{name, use}`. */
export const holdersOf = (device, models) =>
  models
    .filter((model) => !model.shared_with.length)
    .flatMap(({ name, placement }) => placement.devices.filter((use) => use.id === device.id && sizeOf(use)).map((use) => ({ name, use })));

export const heldByOthers = (device, models) =>
  Math.max(device.total_bytes - device.free_bytes - sum(holdersOf(device, models).map(({ use }) => sizeOf(use))), 0);

function segment(selector, share, ...children) {
  const node = element(selector, ...children);
  node.style.width = `${100 * share}%`;
  return node;
}

/** `other` is what is neither the holders' nor free. */
export function bar(total, holders, other) {
  const groups = holders.map(({ name, use }) => {
    const parts = Object.keys(PARTS).map((part) => segment(`span.${part === "other" ? "program" : part}`, use[`${part}_bytes`] / sizeOf(use)));
    return Object.assign(segment("span", sizeOf(use) / total, parts), { title: `${name}: ${breakdown(use)}` });
  });
  const node = element("div.bar", groups, other > total / 1000 ? segment("span.other", other / total) : null);
  node.setAttribute("aria-hidden", "true"); // the lines beside it say the same
  return node;
}
