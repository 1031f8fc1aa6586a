// The models on this machine, with their buttons to load and unload.

import { ask, explain } from "./api.js";
import { reveal } from "./attention.js";
import { button, byId, bytes, element, number, prose, show, table } from "./dom.js";
import { where } from "./placement.js";

const busy = new Map(); // by name, what this page has asked for and awaits
const outcomes = new Map(); // by name, the error or the warnings of the last Load or Unload, as `[tone, text]`
let redraw = null;

export function showCatalog({ models, admin }, status) {
  redraw = () => showCatalog({ models, admin }, status);
  if (!models.length) return show("catalog", [element("p.quiet", "None yet. Check a model above, and pull it.")]);
  const instanceOf = (model) => status.models.find(({ name }) => name === model.name);
  const pending = (model) => busy.get(model.name) ?? status.loading.find(({ name }) => name === model.name)?.stage;
  const columns = {
    Model: (model) => [element("strong", model.name), element("p.quiet", summary(model)), faultsOf(model).map(fault), outcomeOf(model)],
    Size: (model) => (model.size_bytes ? bytes(model.size_bytes) : "–"),
    State: (model) => (pending(model) ? `${pending(model)}…` : instanceOf(model) ? `on ${where(instanceOf(model).placement)}` : "not loaded"),
    ...(admin && { "": (model) => action(model, instanceOf(model) ? "unload" : "load") }),
  };
  const note = admin ? [] : [element("p.quiet", "Loading, unloading and pulling need an admin key.")];
  show("catalog", [table(columns, models.toSorted((a, b) => a.name.localeCompare(b.name))), ...note]);
}

const faultsOf = (model) => model.problems.filter(({ severity }) => severity === "fault");
const fault = ({ message, remedy }) => element("p.bad", prose(`${message} ${remedy}`));
const outcomeOf = ({ name }) => (outcomes.get(name) ?? []).map(([tone, text]) => Object.assign(element(`p.${tone}`, prose(text)), { role: "alert" }));

function summary({ details }) {
  const context = details.context_length && `trained context ${number(details.context_length)}`;
  return [details.family, details.quantization, context, details.capabilities.join(", ")].filter(Boolean).join(" · ");
}

function action(model, verb) {
  const label = verb === "load" ? "Load" : "Unload";
  const isIdle = busy.has(model.name) || (verb === "load" && faultsOf(model).length > 0);
  // A button that is `disabled` would lose the focus.
  const node = button("button.minor", label, () => isIdle || act(model.name, verb));
  return Object.assign(node, { ariaDisabled: isIdle, ariaLabel: `${label} ${model.name}` });
}

async function act(model, verb) {
  busy.set(model, `${verb}ing`);
  outcomes.delete(model);
  redraw();
  try {
    const { warnings } = await ask(verb, { model });
    outcomes.set(model, warnings.map((warning) => ["warn", warning.message ?? warning]));
  } catch (error) {
    outcomes.set(model, [["bad", `Could not ${verb} ${model}. ${explain(error)}`]]);
  }
  busy.delete(model);
  if (!outcomes.get(model).length) return; // the next poll shows the new state
  redraw();
  reveal(byId("catalog").querySelector(`tr[data-key="${CSS.escape(model)}"]`));
}
