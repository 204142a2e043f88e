// Items' titles, and the search for an item by title.

import { buildUrl, readResource, sleep } from "./api.js";
import { createButton, createElement, isolateText, setChildren } from "./dom.js";
import { createField } from "./fields.js";
import { formatSentence } from "./format.js";

const MAX_IDS_PER_REQUEST = 50;
const MAX_RESULTS = 6;
const DEBOUNCE_MS = 200;

// `titles` is a Map by item id.
export function renderItem(id, titles) {
  const title = titles.get(id);
  return title ? [isolateText(title), " ", createElement("small", { class: "id" }, isolateText(id))] : isolateText(id);
}

export function indexTitles(items) {
  return new Map(items.map(({ id, title }) => [id, title]));
}

export async function loadTitles(datasetId, ids, signal) {
  const distinctIds = datasetId ? [...new Set(ids)].filter(Boolean) : [];
  const items = [];
  while (distinctIds.length > 0) {
    const url = buildUrl(`datasets/${datasetId}/items`, { item: distinctIds.splice(0, MAX_IDS_PER_REQUEST) });
    items.push(...(await readResource(url, signal)).items);
  }
  return indexTitles(items);
}

// `getInputs` returns the model's and the dataset's ids. `actions` maps a button's label to a function of an item's id.
export function createItemSearch(getInputs, actions, viewSignal) {
  const control = createElement("input", { type: "search", autocomplete: "off", placeholder: "Title or id" });
  const results = createElement("ul", { class: "rows results", "aria-label": "Search results", "aria-live": "polite" });
  let controller = new AbortController();

  const renderResult = (item) => {
    const buttons = Object.entries(actions).map(([label, action]) => createButton(label, () => action(item.id)));
    return createElement(
      "li",
      {},
      createElement("span", {}, renderItem(item.id, indexTitles([item]))),
      createElement("div", { class: "actions" }, buttons),
    );
  };
  const searchItems = async () => {
    controller.abort();
    controller = new AbortController();
    const signal = AbortSignal.any([viewSignal, controller.signal]);
    const { model, dataset } = getInputs();
    const query = control.value.trim();
    if (!query) return setChildren(results);
    try {
      await sleep(DEBOUNCE_MS, signal);
      const { items } = await readResource(
        buildUrl(`datasets/${dataset}/items`, { query, model, limit: MAX_RESULTS }),
        signal,
      );
      setChildren(
        results,
        items.length > 0 ? items.map(renderResult) : createElement("li", {}, "No item of this model matches."),
      );
    } catch (error) {
      if (!signal.aborted) setChildren(results, createElement("li", {}, formatSentence(error.message)));
    }
  };
  control.addEventListener("input", searchItems);
  control.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
  return createElement("div", {}, createField("query", control, { label: "Find an item" }).element, results);
}
