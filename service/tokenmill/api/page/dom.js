export const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes, so nothing from a model or a server is ever markup.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function table(rows, heading) {
  const row = (cell, values) => element("tr", {}, ...values.map((value) => element(cell, {}, String(value))));
  return element("table", {}, ...(heading ? [row("th", heading)] : []), ...rows.map((values) => row("td", values)));
}

// Wraps an event handler, so that what goes wrong in it is shown.
export const guarded = (handler) => async (event) => {
  if (event?.type === "submit") event.preventDefault();
  byId("problem").hidden = true;
  try {
    await handler(event);
  } catch (error) {
    Object.assign(byId("problem"), { hidden: false, textContent: error.message });
  }
};
