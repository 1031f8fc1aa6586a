// Downloads, each with its progress.

import { explain, follow } from "./api.js";
import { button, byId, bytes, element, fill, prose } from "./dom.js";

export async function pull(model) {
  const stop = new AbortController();
  const [steps, cancel] = [element("div"), button("button.minor", "Cancel", () => stop.abort())];
  const card = element("li.card", element("div.title", element("strong", model), cancel), steps);
  const warnings = [];
  byId("pulls").prepend(card);
  fill(steps, [element("p.quiet", "Starting…")]);
  let ending = element("p.good", "Pulled.");
  try {
    for await (const step of follow("pull", { model }, stop.signal)) {
      if (step.status.startsWith("warning: ")) warnings.push(element("p.warn", prose(step.status)));
      else fill(steps, progress(step));
    }
  } catch (error) {
    ending = stop.signal.aborted ? element("p.quiet", "Cancelled. Another pull resumes it.") : element("p.bad", prose(explain(error)));
  }
  ending.setAttribute("role", "status");
  fill(steps, [ending, ...warnings]);
  cancel.replaceWith(button("button.minor", "Dismiss", () => card.remove()));
  document.dispatchEvent(new Event("pulled"));
}

function progress({ status, completed, total }) {
  const meter = Object.assign(element("progress"), total ? { max: total, value: completed } : {});
  meter.setAttribute("aria-label", status);
  return [element("p.quiet", total ? `${status}: ${bytes(completed)} of ${bytes(total)}` : status), meter];
}
