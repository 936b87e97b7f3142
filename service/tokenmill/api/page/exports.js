import { json } from "./api.js";
import { listModels } from "./chat.js";
import { byId, element, guarded, table } from "./dom.js";

const cards = new Map(); // Kept from poll to poll, so that a button keeps its focus.
const isActive = (job) => ["queued", "running"].includes(job.status);
let nextPoll = null;

export async function listJobs() {
  const jobs = (await json("v1/exports")).data;
  for (const job of jobs.toReversed()) {
    if (!cards.has(job.id)) {
      cards.set(job.id, element("article", { className: "job" }));
      byId("jobs").prepend(cards.get(job.id));
    }
    const card = cards.get(job.id);
    if (card.dataset.status !== job.status) card.replaceChildren(...contents(job));
    card.dataset.status = job.status;
    if (isActive(job)) {
      card.querySelector("progress").value = job.progress;
      card.querySelector("[role=status]").textContent = job.stage;
    }
  }
  clearTimeout(nextPoll);
  if (jobs.some(isActive)) nextPoll = setTimeout(guarded(listJobs), 700);
}

function contents(job) {
  const button = (label, action) => element("button", { onclick: guarded(action) }, label);
  const parts = [
    element("h2", {}, `${job.model} (${job.options.precision})`),
    element("p", { role: "status", className: job.error ? "error" : "hint" }, job.error ?? job.stage),
  ];
  if (isActive(job)) {
    const cancel = () => json(`v1/exports/${job.id}`, { method: "DELETE" }).then(listJobs);
    parts.push(element("progress", { ariaLabel: "Progress" }), button("Cancel", cancel));
  }
  if (job.status === "succeeded") parts.push(...report(job.verification), button("Load and chat", () => load(job.name)));
  return parts;
}

function report({ parts, overall, gate }) {
  const rows = Object.entries({ ...parts, overall }).map(([name, found]) => [
    name,
    found.positions,
    found.max_logit_difference.toPrecision(2),
    found.mean_kl.toPrecision(2),
    `${(100 * found.same_top_token).toFixed(1)}%`,
  ]);
  const heading = ["Against transformers", "Positions", "Logit diff", "Mean KL", "Same top"];
  return [table(rows, heading), element("p", { className: "hint" }, `It passed its gate: ${gate}.`)];
}

async function load(name) {
  await json(`v1/models/${name}/load`, { method: "POST" });
  await listModels(name);
  location.hash = "chat";
}

byId("export").onsubmit = guarded(async ({ target }) => {
  const fields = [...new FormData(target)].map(([name, value]) => [name, value.trim() || null]);
  await json("v1/exports", { body: Object.fromEntries(fields) });
  await listJobs();
});
