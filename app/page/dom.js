// Builds elements. Strings become text nodes or attribute values, so users' text is never parsed as HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
let idCount = 0;

// An attribute that is a function becomes a listener, as in `onclick`. Absent and false values are skipped.
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  setChildren(element, children);
  return element;
}

export function createElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

export function createSvgElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
}

export function generateId() {
  return `element-${++idCount}`;
}

// Isolates users' text, so that right-to-left characters do not reorder the text around it.
export function isolateText(text) {
  return createElement("bdi", {}, text);
}

export function createButton(label, onclick, attributes = {}) {
  return createElement("button", { type: "button", onclick, ...attributes }, label);
}

export function createLinkButton(label, href, className = "") {
  return createElement("a", { href, class: `button ${className}` }, label);
}

export function createHeading(title, description, ...actions) {
  const text = [createElement("h1", { tabindex: -1 }, title), description && createElement("p", {}, description)];
  const actionBar = actions.length > 0 && createElement("div", { class: "actions" }, actions);
  return createElement("div", { class: "heading" }, createElement("div", {}, text), actionBar);
}

export function createCard(title, ...children) {
  return createElement("section", { class: "card" }, title && createElement("h2", {}, title), children);
}

export function createDisclosure(title, ...children) {
  return createElement("details", {}, createElement("summary", {}, title), children);
}

export function createEmptyState(title, ...children) {
  return createElement("section", { class: "card empty" }, createElement("h2", {}, title), children);
}

export function createTable(headings, body) {
  const headingRow = createElement(
    "tr",
    {},
    headings.map((heading) => createElement("th", { scope: "col" }, heading)),
  );
  return createElement("table", { class: "records" }, createElement("thead", {}, headingRow), body);
}
