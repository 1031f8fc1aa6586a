// The dashboard's page of the pool's members.

const POLL_MILLISECONDS = 2000;
const COLOURS = { up: "good", draining: "warn", unknown: "quiet" };
const gibibytes = (count) => `${(count / 2 ** 30).toFixed(1)} GiB`;
const COLUMNS = {
  Model: (model) => model.name,
  State: (model) => model.state,
  Requests: (model) => model.requests || "none",
  Speed: (model) => (model.tokens_per_second ? `${model.tokens_per_second} tokens/s` : "unmeasured"),
};

export default async function (page, { ask, element, table }) {
  const card = ({ name, state, devices, free_bytes, total_bytes, models }) =>
    element(
      "li.card",
      element(
        "div.title",
        element("strong", name),
        element("span", devices.join(", ")),
        element(`span.${COLOURS[state] ?? "bad"}`, state),
        element("span.quiet", `${gibibytes(free_bytes)} free of ${gibibytes(total_bytes)}`),
      ),
      models.length ? table(COLUMNS, models) : element("p.quiet", "No models."),
    );
  const holder = page.appendChild(element("ul.plain"));
  let shown = "";
  while (page.isConnected) {
    const answer = await ask("/moorage/pool").catch((error) => ({ error: error.message }));
    if (JSON.stringify(answer) !== shown) holder.replaceChildren(...(answer.members?.map(card) ?? [element("li.card.fault", answer.error)]));
    shown = JSON.stringify(answer);
    await new Promise((resume) => setTimeout(resume, POLL_MILLISECONDS));
  }
}
