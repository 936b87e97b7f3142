import { takeKeyFromLink } from "./api.js";
import { listModels } from "./chat.js";
import { byId, guarded } from "./dom.js";
import { listJobs } from "./exports.js";

const showView = guarded(async () => {
  takeKeyFromLink();
  const view = location.hash === "#export" ? "export" : "chat";
  for (const name of ["chat", "export"]) {
    byId(`${name}-view`).hidden = name !== view;
    document.querySelector(`nav a[href="#${name}"]`).ariaCurrent = String(name === view);
  }
  if (view === "chat") byId("prompt").focus();
  await (view === "chat" ? listModels() : listJobs());
});

addEventListener("hashchange", showView);
showView();
