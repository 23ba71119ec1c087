// Every element is made here, so a string can only ever become a text node.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "css") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return put(element, children);
}

const isAttributes = (value) => value?.constructor === Object;

/** Replace an element's children. Lists are flattened, and null, false and undefined are skipped. */
export function put(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** h("p.note", { title: "..." }, "text", child) */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = fill(document.createElement(tag), isAttributes(rest[0]) ? rest.shift() : {}, rest);
  element.classList.add(...classes.filter(Boolean));
  return element;
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export const link = (href, ...children) => h("a", { href }, ...children);

export const button = (label, onclick, kind = "", attributes = {}) =>
  h(`button.${kind}`, { type: "button", onclick, ...attributes }, label);

export const field = (label, control, hint) =>
  h("label.field", h("span", label), control, hint && h("small", hint));

/** `options` are [value, label] pairs. */
export const select = (attributes, options, chosen) =>
  h(
    "select",
    attributes,
    options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)),
  );

/** `columns` are [heading, row => cell, class]. */
export function table(columns, rows, empty = "Nothing yet.") {
  if (!rows.length) return h("p.empty", empty);
  const cells = (row) => columns.map(([, cell, kind = ""]) => h(`td.${kind}`, cell(row)));
  return h(
    "table",
    h(
      "thead",
      h(
        "tr",
        columns.map(([heading, , kind = ""]) => h(`th.${kind}`, { scope: "col" }, heading)),
      ),
    ),
    h(
      "tbody",
      rows.map((row) => h("tr", cells(row))),
    ),
  );
}

export const card = (title, ...children) => h("section.card", title && h("h2", title), children);

export const tile = (label, value, note) =>
  h("div.tile", h("span", label), h("b", value), note && h("small", note));
