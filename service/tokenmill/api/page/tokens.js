// Tokens coloured by probability, with their alternatives for the pointer and the keyboard.
import { byId, element, table } from "./dom.js";

const percent = (logprob) => `${(100 * Math.exp(logprob)).toFixed(1)}%`;
const scores = new WeakMap();
let current = null;

export function tokenSpan(text, score) {
  const span = element("span", { className: "token" }, text);
  span.style.setProperty("--share", `${Math.min(85, -18 * score.logprob)}%`);
  scores.set(span, score);
  return span;
}

export function explorable(text) {
  text.tabIndex = 0;
  text.onpointerover = (event) => show(scores.has(event.target) ? event.target : null);
  text.onpointerleave = (event) => event.pointerType === "mouse" && show(null);
  text.onblur = () => show(null);
  text.onkeydown = (event) => {
    if (event.key === "Escape") show(null);
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const spans = [...text.querySelectorAll(".token")];
    if (step) show(spans[Math.max(0, spans.indexOf(current) + step)] ?? current);
  };
  return text;
}

function show(span) {
  const tip = byId("alternatives");
  current?.classList.remove("current");
  current = span;
  tip.hidden = !span;
  if (!span) return;
  span.classList.add("current");
  span.scrollIntoView({ block: "nearest" });
  const score = scores.get(span);
  const row = (entry) => [JSON.stringify(entry.token), percent(entry.logprob)];
  tip.replaceChildren(table(score.top_logprobs.filter((top) => top.token !== score.token).map(row), row(score)));
  const place = span.getBoundingClientRect();
  const fitsBelow = place.bottom + tip.offsetHeight + 8 < innerHeight;
  tip.style.left = `${Math.max(0, Math.min(place.left, innerWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${fitsBelow ? place.bottom + 4 : place.top - tip.offsetHeight - 4}px`;
}
