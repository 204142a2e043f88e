// Renders the view that the URL's fragment names. All navigation state is in the URL, so Back and reload work.

import { buildUrl } from "./api.js";
import { createElement, createEmptyState, createHeading, createLinkButton, setChildren } from "./dom.js";
import { formatSentence } from "./format.js";

const main = document.querySelector("main");
let routes = [];
let controller = new AbortController();
let renderedPath = null;

// Each route is [pattern, view]. A view takes {query, signal, runInBackground} and the pattern's groups, and returns
// its elements. `signal` aborts when the view is closed.
export function startRouter(routeTable) {
  routes = routeTable;
  addEventListener("hashchange", renderRoute);
  return renderRoute();
}

export function buildHref(path, query) {
  return `#${buildUrl(path, query)}`;
}

export function navigateTo(path, query) {
  location.hash = buildHref(path, query);
}

export async function renderRoute() {
  controller.abort();
  const { signal } = (controller = new AbortController());
  const [, fragmentPath, queryText] = location.hash.match(/^#?([^?]*)(.*)$/);
  const path = fragmentPath || "/jobs";
  const query = Object.fromEntries(new URLSearchParams(queryText));
  const showError = (error) => signal.aborted || showView(path, renderError(error));
  const runInBackground = (task) => void task().catch(showError);
  main.inert = path !== renderedPath;
  main.ariaBusy = "true";
  try {
    const [pattern, view] = routes.find(([candidate]) => candidate.test(path)) ?? [];
    if (!view) throw new Error("There is no such page.");
    const elements = await view({ query, signal, runInBackground, ...path.match(pattern).groups });
    if (!signal.aborted) showView(path, elements);
  } catch (error) {
    showError(error);
  }
}

function showView(path, elements) {
  const focusedName = document.activeElement?.name;
  setChildren(main, elements);
  main.inert = false;
  main.ariaBusy = null;
  const heading = main.querySelector("h1");
  document.title = `${heading.textContent} · seqaudit`;
  for (const link of document.querySelectorAll("nav[aria-label=Main] a")) {
    link.ariaCurrent = `#${path}`.startsWith(link.hash) ? "page" : null;
  }
  // A filter that changed the URL keeps the focus.
  const control = path === renderedPath && focusedName && main.querySelector(`[name="${CSS.escape(focusedName)}"]`);
  if (!control) scrollTo(0, 0);
  (control || main.querySelector("[aria-invalid]") || heading).focus();
  renderedPath = path;
}

function renderError(error) {
  const message = createElement("p", { role: "alert" }, formatSentence(error.message));
  return [
    createHeading("Error"),
    createEmptyState("This page cannot be shown", message, createLinkButton("Go to jobs", "#/jobs")),
  ];
}
