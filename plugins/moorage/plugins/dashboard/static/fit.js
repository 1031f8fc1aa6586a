// The "will it fit?" form, which is also the way to a pull.

import { ask, explain } from "./api.js";
import { button, byId, bytes, element, number, prose, show, speed } from "./dom.js";
import { bar, breakdown, heldByOthers, holdersOf, sizeOf, sum, where } from "./placement.js";
import { pull } from "./pulls.js";

const LONGEST_CONTEXT = 131072;
const [form, model, context, cache] = ["fit", "fit-model", "fit-context", "fit-cache"].map(byId);

let catalog = { models: [], admin: false };
let pending = null;
let plannedOn = null;

const canonical = (name) => name.trim().toLowerCase().replace(/:latest$/, "");
const known = (wanted) => catalog.models.find(({ name }) => canonical(name) === canonical(wanted));
const provedOf = (devices) => JSON.stringify(devices.map(({ id, backends }) => [id, backends]));

export function offerForPlans(offered) {
  catalog = offered;
  show("known", catalog.models.map(({ name }) => Object.assign(element("option"), { value: name })));
}

/** Takes a verdict down once it no longer rests on these devices. A lost server has none. */
export function checkVerdict(devices) {
  if (plannedOn !== null && plannedOn !== provedOf(devices)) clear(element("p.quiet", "The machine has changed. Check again."));
}

function clear(...children) {
  pending?.abort();
  plannedOn = null;
  show("plan", children);
}

function showContext() {
  byId("fit-tokens").value = `${number(context.valueAsNumber)} tokens`;
}

async function check() {
  const question = { model: model.value.trim(), context: context.valueAsNumber, kv_cache: cache.value };
  if (!question.model) return;
  clear(element("p.quiet", `Planning ${question.model}…`));
  const { signal } = (pending = new AbortController());
  try {
    const planned = await ask("plan", question, signal);
    const status = await ask("status", null, signal); // with free memory as the plan read it
    plannedOn = provedOf(status.devices);
    show("plan", [...describe(question.model, planned, status), ...offer(question.model, planned.fits ? "Pull" : "Pull anyway")]);
  } catch (error) {
    if (signal.aborted) return;
    const mayExist = error.status === 400; // as for a model whose size is known only once it is converted
    show("plan", [element("p.bad", prose(explain(error))), ...(mayExist ? offer(question.model, "Pull anyway") : [])]);
  }
}

function offer(name, label) {
  if (known(name) || !catalog.admin) return [];
  return [button("button", `${label} ${name}`, (event) => {
    event.target.remove();
    pull(name);
  })];
}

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

function describe(name, planned, { devices, models }) {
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
    const keys = Object.entries(change).map(([key, value]) => `${key} = ${JSON.stringify(value)}`);
    const outcome = onGpus ? `${onGpus}/${planned.layers} layers on GPUs` : "it fits in RAM";
    return element("li", "With ", element("code", keys.join(", ")), `: ${outcome}${rate ? `, at about ${speed(rate)}` : ""}.`);
  });
  const notes = [...planned.reasons.map((reason) => element("li", prose(reason))), ...changes];
  const asOf = element("span.quiet", `as of ${new Date().toLocaleTimeString()}`);
  return [element("p.title", verdict(name, planned, devices), asOf), ...prediction(planned), ...bars, element("ul", notes)];
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  check();
});
form.addEventListener("input", ({ target }) => {
  if (target === model) context.max = Math.max(known(model.value)?.details.context_length || LONGEST_CONTEXT, context.min);
  clear();
  showContext();
});
context.addEventListener("change", check);
cache.addEventListener("change", check);
showContext();
