// The tenant's models and logs, with the names under which the console shows them.

import { listAllRecords } from "./api.js";
import { createElement, createEmptyState, createLinkButton } from "./dom.js";
import { createSelectField } from "./fields.js";
import { formatDateTime } from "./format.js";

export const UPLOAD_NOUNS = { model: "model", dataset: "log" };
const SHORT_ID_LENGTH = 4;

export class Uploads {
  #names = new Map();

  static async load(signal) {
    const [model, dataset] = await Promise.all(
      ["models", "datasets"].map((route) => listAllRecords(route, {}, signal)),
    );
    return new Uploads({ model, dataset });
  }

  // `records` holds each kind's list, newest first. Equal names get the end of their id as a suffix.
  constructor(records) {
    this.records = records;
    for (const [name, group] of Map.groupBy(Object.values(records).flat(), (record) => record.label ?? record.name)) {
      for (const { id } of group)
        this.#names.set(id, group.length > 1 ? `${name} #${id.slice(-SHORT_ID_LENGTH)}` : name);
    }
  }

  has(id) {
    return this.#names.has(id);
  }

  getName(id) {
    return this.#names.get(id) ?? (id.startsWith("model") ? "a deleted model" : "a deleted log");
  }

  // With `emptyText`, the field is optional. A record without a unique label is listed with its creation time.
  createSelectField(path, kind, { emptyText, ...options } = {}) {
    const choices = this.records[kind].map(({ id, label, created_at }) => [
      id,
      this.getName(id) === label ? label : `${this.getName(id)} (${formatDateTime(created_at)})`,
    ]);
    return createSelectField(path, emptyText ? [["", emptyText], ...choices] : choices, options);
  }

  // Returns a prompt to upload whichever of `kinds` has no record, or null if all have one.
  renderMissingKinds(kinds) {
    const missingKinds = kinds.filter((kind) => this.records[kind].length === 0);
    if (missingKinds.length === 0) return null;
    const links = missingKinds.map((kind) =>
      createLinkButton(`Upload a ${UPLOAD_NOUNS[kind]}`, `#/${kind}s/new`, "primary requires-write"),
    );
    const title = `Start with ${missingKinds.map((kind) => `a ${UPLOAD_NOUNS[kind]}`).join(" and ")}`;
    const explanation =
      "A model is your recommender's checkpoint. A log holds the users' histories that it is tested on.";
    return createEmptyState(
      title,
      createElement("p", {}, explanation),
      createElement("div", { class: "actions" }, links),
    );
  }
}
