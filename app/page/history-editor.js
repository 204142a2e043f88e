// Builds the history to attack: from a user in the log, by title, or as typed ids.

import { buildUrl, readResource } from "./api.js";
import { createButton, createElement, isolateText, setChildren } from "./dom.js";
import { createField, createFieldGrid, getValues } from "./fields.js";
import { formatCount } from "./format.js";
import { runFormAction } from "./forms.js";
import { createItemSearch, indexTitles, loadTitles, renderItem } from "./items.js";

const MAX_LISTED_ITEMS = 100;
export const HISTORY_NAMES = ["sequence", "target", "next_item"];

// `fields` are the attack form's, and hold all the state. Returns {element, refresh}; `refresh` shows their titles.
export function createHistoryEditor(fields, signal) {
  const { model, dataset, sequence, target, next_item, timestamps, query_timestamp } = fields;
  const userField = createField("user", createElement("input", { placeholder: "a random user", autocomplete: "off" }));
  const userNote = createElement("p", { class: "muted", role: "status" });
  const preview = createElement("div", { class: "preview" });
  let refreshCount = 0;

  const runAction = (action) => runFormAction(element.closest("form"), action);
  const applyChange = (change) =>
    runAction(async () => {
      await change();
      element.dispatchEvent(new Event("change", { bubbles: true }));
    });
  const setGoal = (field, id) => [target, next_item].forEach((goal) => goal.setValue(goal === field ? id : undefined));
  const appendItem = (id) => {
    const times = timestamps.getValue();
    if (times) timestamps.setValue([...times, query_timestamp.getValue() ?? times.at(-1)]);
    sequence.setValue([...(sequence.getValue() ?? []), id]);
  };
  const removeItem = (index) =>
    [sequence, timestamps].forEach((field) => field.setValue(field.getValue()?.toSpliced(index, 1)));

  const loadUserHistory = async () => {
    const url = buildUrl(`datasets/${dataset.getValue()}/history`, {
      user: userField.getValue(),
      model: model.getValue(),
    });
    const history = await readResource(url, signal);
    sequence.setValue(history.sequence.map(({ id }) => id));
    timestamps.setValue(history.timestamps);
    query_timestamp.setValue(history.query_timestamp);
    next_item.setValue(undefined);
    const nextId = history.next_item.id;
    const demoteButton = createButton("Demote it", () => applyChange(() => setGoal(next_item, nextId)), {
      class: "link",
    });
    setChildren(
      userNote,
      "The next item of user ",
      isolateText(history.user),
      " was ",
      renderItem(nextId, indexTitles([history.next_item])),
      ". ",
      demoteButton,
    );
  };

  const refresh = async () => {
    const refreshId = ++refreshCount;
    const values = getValues({ dataset, sequence, target, next_item });
    const ids = (values.sequence ?? []).map(String);
    const start = Math.max(0, ids.length - MAX_LISTED_ITEMS);
    const goalId = values.target ?? values.next_item;
    lookups.hidden = !values.dataset;
    const titles = await loadTitles(values.dataset, [...ids.slice(start), goalId], signal);
    if (refreshId !== refreshCount) return;
    const renderEntry = (id, index) => {
      const remove = () => applyChange(() => removeItem(start + index));
      const button = createButton("×", remove, { class: "link", "aria-label": `Remove ${titles.get(id) ?? id}` });
      return createElement("li", {}, createElement("span", {}, renderItem(id, titles)), button);
    };
    const list = createElement(
      "ol",
      { class: "rows", "aria-label": "Items in the history" },
      ids.slice(start).map(renderEntry),
    );
    const summary =
      ids.length > 0
        ? `${formatCount(ids.length, "item")}, oldest first${start > 0 ? `; the newest ${MAX_LISTED_ITEMS} are listed` : ""}`
        : "The history is empty";
    const goal = [
      values.target ? "Goal: promote " : "Goal: demote ",
      goalId ? renderItem(goalId, titles) : "the top recommendation",
    ];
    setChildren(preview, createElement("h3", {}, summary), list, createElement("p", {}, goal));
    list.scrollTop = list.scrollHeight;
  };

  const searchActions = {
    Add: (id) => applyChange(() => appendItem(id)),
    Promote: (id) => applyChange(() => setGoal(target, id)),
    Demote: (id) => applyChange(() => setGoal(next_item, id)),
  };
  const loadButton = createButton("Take from the log", () => applyChange(loadUserHistory));
  userField.control.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    loadButton.click();
  });
  // Typed ids are no longer aligned with the timestamps from the log.
  sequence.control.addEventListener("input", () =>
    [timestamps, query_timestamp].forEach((field) => field.setValue(undefined)),
  );
  const search = createItemSearch(() => getValues({ model, dataset }), searchActions, signal);
  const lookups = createElement(
    "div",
    {},
    createElement("div", { class: "inline" }, userField.element, loadButton),
    userNote,
    search,
  );
  const element = createElement(
    "div",
    {},
    createElement("div", { class: "columns" }, lookups, preview),
    createFieldGrid(fields, HISTORY_NAMES),
  );
  // Submitting reports an invalid field, so a failed refresh only leaves the preview unchanged.
  return { element, refresh: () => refresh().catch(() => {}) };
}
