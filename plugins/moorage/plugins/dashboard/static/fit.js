// The "will it fit?" form, which is also the way to a pull.

import { ask, explain } from "./api.js";
import { reveal } from "./attention.js";
import { button, byId, bytes, canonical, element, number, prose, show, speed } from "./dom.js";
import { bar, breakdown, heldByOthers, holdersOf, sizeOf, sum, where } from "./placement.js";
import { isPulling, pull } from "./pulls.js";

const LONGEST_CONTEXT = 131072;
const CONTEXT_STEP = 1024;
const LIFE_MS = 120_000; // watching the machine starts processes on the server, so it does not go on for ever
const FLICKER_BYTES = 64 * 2 ** 20;
const [form, model, context, cache] = ["fit", "fit-model", "fit-context", "fit-cache"].map(byId);

let catalog = { models: [], admin: false };
let pending = null;
let basis = null; // of the verdict that is shown: `{asked, answered, planned, status}`
let offered = null; // a model that is not here, and that a pull could bring: `{name, label}`

const known = (wanted) => catalog.models.find(({ name }) => canonical(name) === canonical(wanted));
const outline = ({ devices, models }) =>
  JSON.stringify([devices.map(({ id, backends }) => [id, backends]), models.map(({ name, placement }) => [name, placement.context])]);

export const hasVerdict = () => basis !== null;

export function offerForPlans(listed) {
  catalog = listed;
  show("known", catalog.models.map(({ name }) => Object.assign(element("option"), { value: name })));
  showOffer();
}

/** Plans again once the machine is no longer as the verdict found it. `status` was asked for at `since`. */
export function checkVerdict(status, since) {
  if (!basis || since < basis.answered) return;
  if (since - basis.asked > LIFE_MS) withdrawVerdict("The machine may have changed since this was planned.");
  else if (outline(status) !== outline(basis.status) || status.devices.some(hasOtherRoom)) check(basis.asked);
}

/** A change matters the more, the less room the plan has to spare on that device. */
function hasOtherRoom({ id, free_bytes: free }, index) {
  const before = basis.status.devices[index].free_bytes;
  const spare = before - sum(basis.planned.devices.filter((use) => use.id === id).map(sizeOf));
  return Math.abs(free - before) > Math.max(Math.abs(spare) / 10, FLICKER_BYTES);
}

export function withdrawVerdict(why) {
  if (!basis) return;
  basis = null;
  show("plan", [element("p.quiet", `${why} Check again.`)]);
}

function clear(...children) {
  pending?.abort();
  basis = offered = null;
  show("plan", children);
  showOffer();
}

function showContext() {
  const text = context.valueAsNumber ? `${number(context.valueAsNumber)} tokens` : "as configured";
  byId("fit-tokens").value = context.ariaValueText = text;
}

/** `repeated` is when the person asked, if the page is now asking again by itself. */
async function check(repeated) {
  const name = model.value.trim();
  if (!name) return;
  const changes = { ...(context.valueAsNumber && { context: context.valueAsNumber }), ...(cache.value && { kv_cache: cache.value }) };
  clear(element("p.quiet", `Planning ${name}…`));
  const { signal } = (pending = new AbortController());
  // The catalog would not do: it has no aliases, and no model that cannot be read.
  const isAbsent = await ask("show", { model: name }, signal).then(() => false, (error) => error.status === 404);
  try {
    const planned = await ask("plan", { model: name, ...changes }, signal);
    const status = await ask("status", null, signal); // with free memory as the plan read it
    basis = { asked: repeated ?? performance.now(), answered: performance.now(), planned, status };
    offered = isAbsent ? { name, label: planned.fits ? "Pull" : "Pull anyway" } : null;
    show("plan", describe(name, planned, status, changes));
  } catch (error) {
    if (signal.aborted) return;
    // The server advises this for a model whose size is known only once it is converted.
    offered = isAbsent && error.message.includes("Pull it first") ? { name, label: "Pull" } : null;
    show("plan", [element("p.bad", prose(explain(error)))]);
  }
  showOffer();
  if (!repeated) [byId("offer"), byId("plan").firstChild].forEach(reveal);
}

function showOffer() {
  const { name, label } = offered ?? {};
  const isUseful = name && catalog.admin && !known(name) && !isPulling(name);
  const start = () => {
    offered = null;
    showOffer();
    pull(name);
  };
  show("offer", isUseful ? [button("button", `${label} ${name}`, start)] : []);
}

const keysOf = (change) => element("code", Object.entries(change).map(([key, value]) => `${key} = ${JSON.stringify(value)}`).join(", "));

function verdict(name, planned, devices) {
  const context = planned.context ? ` at a context of ${number(planned.context)}` : "";
  if (!planned.fits) return element("strong.bad", `${name} does not fit${context}.`);
  const spills = (planned.gpu_layers < planned.layers || planned.cpu_experts) && devices.some(({ id }) => id !== "cpu");
  return element(spills ? "strong.warn" : "strong.good", `${name} fits${context}, on ${where(planned)}.`);
}

function prediction({ fits, advice, tokens_per_second: writing, prompt_tokens_per_second: reading }) {
  if (!fits) return [];
  const rates = [writing && `replies at ${speed(writing)}`, reading && `prompts at ${speed(reading)}`].filter(Boolean);
  return [rates.length ? element("p", `Predicted: ${rates.join(", ")}. `, prose(advice)) : element("p.quiet", "Its speed cannot be predicted here.")];
}

function describe(name, planned, { devices, models }, supposed) {
  const bars = planned.devices.filter(sizeOf).flatMap((use) => {
    const device = devices.find(({ id }) => id === use.id);
    const [total, other] = device ? [device.total_bytes, heldByOthers(device, models)] : [sizeOf(use), 0];
    const neighbours = holdersOf(use, models).filter((holder) => canonical(holder.name) !== canonical(name));
    const loaded = sum(neighbours.map((holder) => sizeOf(holder.use)));
    const held = Object.entries({ "loaded models": loaded, "other programs": other }).filter(([, size]) => size >= 2 ** 20);
    const need = element("span.quiet", `${bytes(sizeOf(use))} of ${bytes(total)}`, held.map(([who, size]) => `; ${who} hold ${bytes(size)}`));
    return [
      element("div.title", element("strong", use.id), element("span.quiet", breakdown(use)), need),
      bar(Math.max(total, sizeOf(use) + loaded + other), [{ name: use.id, use }], loaded + other),
    ];
  });
  const changes = planned.alternatives.map(({ change, gpu_layers: onGpus, tokens_per_second: rate }) => {
    const outcome = onGpus ? `${onGpus}/${planned.layers} layers on GPUs` : "it fits in RAM";
    return element("li", "With ", keysOf(change), `: ${outcome}${rate ? `, at about ${speed(rate)}` : ""}.`);
  });
  const notes = [...planned.reasons.map((reason) => element("li", prose(reason))), ...changes];
  const asOf = element("span.quiet", `as of ${new Date().toLocaleTimeString()}`);
  const proviso = Object.keys(supposed).length ? [element("p", "This supposes ", keysOf(supposed), " in the model's table of the config. Load uses the config as it is.")] : [];
  return [element("p.title", verdict(name, planned, devices), asOf), ...proviso, ...prediction(planned), ...bars, element("ul", notes)];
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  check();
});
form.addEventListener("input", ({ target }) => {
  if (target === model) {
    const longest = known(model.value)?.details.context_length || LONGEST_CONTEXT;
    Object.assign(context, { max: longest, step: Math.min(CONTEXT_STEP, longest), value: 0 });
  }
  clear();
  showContext();
});
for (const field of [context, cache]) field.addEventListener("change", () => check());
document.addEventListener("pulled", ({ detail }) => {
  if (offered && canonical(offered.name) === canonical(detail)) offered = null;
});
showContext();
