import { asCurl, call, events, json } from "./api.js";
import { byId, element, guarded } from "./dom.js";
import { explorable, tokenSpan } from "./tokens.js";

const options = byId("options").elements;
const log = byId("messages");
let history = [];
let lastRequest = null;
let running = null;
let models = [];

export async function listModels(chosen = options.model.value) {
  models = (await json("v1/models")).data;
  options.model.replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
  if (!models.length) throw new Error("No model is loaded. Make one under Export.");
}

// A model with no chat template continues the text that it is given.
function request(text) {
  const body = { model: options.model.value || undefined, stream: true, stream_options: { include_usage: true } };
  for (const input of options) if (input.type === "number" && input.value) body[input.name] = input.valueAsNumber;
  if (models.find(({ id }) => id === body.model)?.chat === false) {
    const prompt = [options.system.value, text].filter(Boolean).join("\n\n");
    return { path: "v1/completions", body: { ...body, prompt, logprobs: options.colour.checked ? 5 : undefined } };
  }
  const system = options.system.value ? [{ role: "system", content: options.system.value }] : [];
  const scored = options.colour.checked ? { logprobs: true, top_logprobs: 5 } : {};
  const messages = [...system, ...history, { role: "user", content: text }];
  return { path: "v1/chat/completions", body: { ...body, ...scored, messages } };
}

// Each route's logprobs, in the chat route's form.
function scoresOf({ logprobs }) {
  const listed = (top) => Object.entries(top).map(([token, logprob]) => ({ token, logprob }));
  const scoreAt = (token, at) => ({
    token,
    logprob: logprobs.token_logprobs[at],
    top_logprobs: listed(logprobs.top_logprobs[at]).sort((a, b) => b.logprob - a.logprob),
  });
  return logprobs?.content ?? logprobs?.tokens.map(scoreAt) ?? [];
}

// The text is the reply's own. A token that holds only part of a character colours what follows it.
function coloured(text, scores) {
  const pieces = [];
  for (const [index, score] of scores.entries()) {
    const whole = text.startsWith(score.token) ? score.token.length : 0;
    const length = index === scores.length - 1 ? text.length : whole;
    if (length) pieces.push(tokenSpan(text.slice(0, length), score));
    text = text.slice(length);
  }
  return [...pieces, text];
}

function figures(began, first, usage) {
  const rate = (1000 * (usage.completion_tokens - 1)) / (performance.now() - first);
  const cached = `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`;
  const speed = usage.completion_tokens > 1 ? [`${rate.toFixed(0)} tokens/s`] : [];
  return [`First token in ${(first - began).toFixed(0)} ms`, ...speed, cached].join(" · ");
}

async function stream(response, began, reply) {
  const reasoning = element("div", { className: "text reasoning" });
  const footer = element("p", { className: "figures" });
  log.append(element("div", { className: "assistant" }, reasoning, reply, footer));
  let first = null;
  try {
    for await (const { choices: [choice], usage } of events(response)) {
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 80 || !first;
      first ??= performance.now();
      if (usage) footer.textContent = figures(began, first, usage);
      reasoning.append(choice?.delta?.reasoning_content ?? "");
      if (choice) reply.append(...coloured(choice.text ?? choice.delta.content ?? "", scoresOf(choice)));
      if (following) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    footer.textContent = "Stopped";
    throw error;
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  log.ariaBusy = String(Boolean(running));
}

async function send() {
  const text = byId("prompt").value;
  if (running || !text.trim() || !byId("options").reportValidity()) return;
  const [began, turns, reply] = [performance.now(), history, explorable(element("div", { className: "text" }))];
  const question = element("div", { className: "user" }, text);
  lastRequest = request(text);
  log.append(question);
  byId("prompt").value = "";
  setRunning(new AbortController());
  try {
    await stream(await call(lastRequest.path, { body: lastRequest.body, signal: running.signal }), began, reply);
  } catch (error) {
    if (error.name !== "AbortError") throw error;
  } finally {
    if (reply.parentNode) {
      turns.push({ role: "user", content: text }, { role: "assistant", content: reply.textContent });
    } else {
      question.remove(); // It was refused, so the text goes back to be changed.
      byId("prompt").value ||= text;
    }
    setRunning(null);
    byId("prompt").focus();
  }
}

byId("composer").onsubmit = guarded(send);
byId("stop").onclick = () => running?.abort();
byId("prompt").onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("clear").onclick = () => {
  running?.abort();
  [history, lastRequest] = [[], null];
  log.replaceChildren();
};
byId("copy").onclick = guarded(async () => {
  const typed = byId("prompt").value;
  const { path, body } = typed || !lastRequest ? request(typed || "Hello") : lastRequest;
  Object.assign(byId("curl"), { hidden: false, textContent: asCurl(path, body) });
  getSelection().selectAllChildren(byId("curl")); // Over plain HTTP, a page has no clipboard.
  await navigator.clipboard?.writeText(byId("curl").textContent);
});
