// The models on this machine, with their buttons to load and unload.

import { ask, explain } from "./api.js";
import { button, bytes, element, number, prose, show, table } from "./dom.js";
import { where } from "./placement.js";

const busy = new Map(); // by name, what this page has asked for and awaits

export function showCatalog({ models, admin }, status) {
  if (!models.length) return show("catalog", [element("p.quiet", "None yet. Check a model above, and pull it.")]);
  const instanceOf = (model) => status.models.find(({ name }) => name === model.name);
  const pending = (model) => busy.get(model.name) ?? status.loading.find(({ name }) => name === model.name)?.stage;
  const columns = {
    Model: (model) => [element("strong", model.name), element("p.quiet", summary(model)), faultsOf(model).map(fault)],
    Size: (model) => (model.size_bytes ? bytes(model.size_bytes) : "–"),
    State: (model) => (pending(model) ? `${pending(model)}…` : instanceOf(model) ? `on ${where(instanceOf(model).placement)}` : "not loaded"),
    ...(admin && { "": (model) => action(model, instanceOf(model) ? "unload" : "load") }),
  };
  const note = admin ? [] : [element("p.quiet", "Loading, unloading and pulling need an admin key.")];
  show("catalog", [table(columns, models.toSorted((a, b) => a.name.localeCompare(b.name))), ...note]);
}

const faultsOf = (model) => model.problems.filter(({ severity }) => severity === "fault");
const fault = ({ message, remedy }) => element("p.bad", prose(`${message} ${remedy}`));

function summary({ details }) {
  const context = details.context_length && `context ${number(details.context_length)}`;
  return [details.family, details.quantization, context, details.capabilities.join(", ")].filter(Boolean).join(" · ");
}

function action(model, verb) {
  const label = verb === "load" ? "Load" : "Unload";
  const node = button("button.minor", label, () => act(model.name, verb, node));
  node.disabled = busy.has(model.name) || (verb === "load" && faultsOf(model).length > 0);
  node.setAttribute("aria-label", `${label} ${model.name}`);
  return node;
}

async function act(model, verb, node) {
  busy.set(model, `${verb}ing`);
  node.disabled = true;
  show("outcome", []);
  try {
    const { warnings } = await ask(verb, { model });
    show("outcome", warnings.map((warning) => element("p.card.notice", prose(warning.message ?? warning))));
  } catch (error) {
    show("outcome", [element("p.card.fault", prose(`Could not ${verb} ${model}. ${explain(error)}`))]);
  }
  busy.delete(model);
}
