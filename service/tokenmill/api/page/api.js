import { byId } from "./dom.js";

// The link that the server prints at start-up carries the admin key. It leaves the address bar, and lasts as
// long as this tab. A key that is typed in is kept in memory only.
let key = sessionStorage.getItem("admin-key") ?? "";

export function takeKeyFromLink() {
  const linked = new URLSearchParams(location.hash.slice(1)).get("admin-key");
  if (!linked) return;
  sessionStorage.setItem("admin-key", (key = linked));
  history.replaceState(null, "", "#export");
}

export async function call(path, { method, body, signal } = {}) {
  for (;;) {
    const response = await fetch(path, {
      method: method ?? (body ? "POST" : "GET"),
      headers: key ? { Authorization: `Bearer ${key}` } : {},
      body: body && JSON.stringify(body),
      signal,
    });
    if (response.ok) return response;
    const reply = await response.json().catch(() => ({}));
    const message = reply.error?.message ?? `The server answered ${response.status}.`;
    if (response.status !== 401 || !(await askForKey(message))) throw new Error(message);
  }
}

export const json = async (path, options) => (await call(path, options)).json();

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unread + read.value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

export function asCurl(path, body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const authorization = key ? ' -H "Authorization: Bearer $API_KEY"' : "";
  return `curl ${quoted(new URL(path, location).href)}${authorization} -d ${quoted(JSON.stringify(body))}`;
}

function askForKey(reason) {
  const dialog = byId("key-dialog");
  byId("key-reason").textContent = reason.replace(/, as `.*/, ".");
  byId("key").value = dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    const closed = () => {
      if (dialog.returnValue) key = byId("key").value.trim();
      resolve(Boolean(dialog.returnValue));
    };
    dialog.addEventListener("close", closed, { once: true });
  });
}
