// The "will it fit?" form.

import { ask } from "./api.js";
import { byId, element, number, prose, show } from "./dom.js";
import { plan } from "./views.js";

const LONGEST_CONTEXT = 131072;
const [form, model, context, cache] = ["fit", "fit-model", "fit-context", "fit-cache"].map(byId);

let known = [];
let pending = null;

export function offerModels(models) {
  known = models;
  show("known", models.map(({ name }) => Object.assign(element("option"), { value: name })));
}

export function startForm(devices) {
  const checkIfNamed = () => model.value.trim() && check(devices);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    check(devices);
  });
  model.addEventListener("input", () => {
    const trained = known.find(({ name }) => name === model.value)?.details.context_length;
    context.max = Math.max(trained || LONGEST_CONTEXT, context.min);
    showContext();
  });
  context.addEventListener("input", showContext);
  context.addEventListener("change", checkIfNamed);
  cache.addEventListener("change", checkIfNamed);
  showContext();
}

function showContext() {
  byId("fit-tokens").value = `${number(context.valueAsNumber)} tokens`;
}

async function check(devices) {
  pending?.abort();
  const { signal } = (pending = new AbortController());
  const result = byId("plan");
  if (!result.children.length) show("plan", [element("p.quiet", "Planning…")]);
  result.classList.add("stale");
  try {
    const question = { model: model.value.trim(), context: context.valueAsNumber, kv_cache: cache.value };
    show("plan", plan(await ask("plan", question, signal), devices()));
  } catch (error) {
    if (signal.aborted) return;
    show("plan", [element("p.bad", prose(error.message))]);
  }
  result.classList.remove("stale");
}
