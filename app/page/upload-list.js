// The list of models or of logs.

import { sendRequest } from "./api.js";
import { createConfirmButton, createDownloadButton, openDialog } from "./dialogs.js";
import {
  createButton,
  createCard,
  createDisclosure,
  createElement,
  createHeading,
  createLinkButton,
  createTable,
  isolateText,
} from "./dom.js";
import { createField } from "./fields.js";
import { formatCount, formatDateTime, formatErrorMessage } from "./format.js";
import { createPager, getPageRange } from "./pager.js";
import { buildHref, renderRoute } from "./router.js";
import { UPLOAD_NOUNS, Uploads } from "./uploads.js";

const LISTS = {
  model: {
    title: "Models",
    description: "Checkpoints that you uploaded, and the models that jobs made.",
    describe: (model) =>
      `${model.architecture} from ${model.source}: ${formatCount(model.items, "item")}, maximum length ${model.window}`,
    getNotes: (model) => model.assumptions,
    notesNoun: "assumption",
  },
  dataset: {
    title: "Logs",
    description: "Users' interactions, from which audits take their histories.",
    describe: (log) => ["user", "item", "interaction"].map((noun) => formatCount(log[`${noun}s`], noun)).join(", "),
    getNotes: (log) => log.notes,
    notesNoun: "note",
  },
};

export async function renderUploadList({ kind, query, signal }) {
  const uploads = await Uploads.load(signal);
  const records = uploads.records[kind];
  const { offset, limit } = getPageRange(query);
  const rows = records
    .slice(offset, offset + limit)
    .map((record) => renderRow(kind, record, uploads.getName(record.id), signal));
  const uploadLink = createLinkButton(`Upload a ${UPLOAD_NOUNS[kind]}`, `#/${kind}s/new`, "primary requires-write");
  const table = createTable(["Name", "Contents", "Actions"], createElement("tbody", {}, rows));
  return [
    createHeading(LISTS[kind].title, LISTS[kind].description, records.length > 0 && uploadLink),
    uploads.renderMissingKinds([kind]) ?? createCard(null, table, createPager(`/${kind}s`, query, records.length)),
  ];
}

function renderRow(kind, record, name, signal) {
  const { describe, getNotes, notesNoun } = LISTS[kind];
  const route = `${kind}s/${record.id}`;
  const notes = getNotes(record).map((note) => createElement("li", {}, formatErrorMessage(note)));
  const deleteButton = createConfirmButton("Delete", {
    title: `Delete this ${UPLOAD_NOUNS[kind]}?`,
    message: [
      createElement("b", {}, isolateText(name)),
      " and its files will be removed permanently. Its jobs and their reports are kept.",
    ],
    submit: () => sendRequest(route, { method: "DELETE" }).then(renderRoute),
  });
  const actions = [
    createLinkButton("Audit", buildHref("/new/audit", { [kind]: record.id }), "requires-write"),
    createLinkButton("Jobs", buildHref("/jobs", { [kind]: record.id })),
    kind === "model" && createDownloadButton(route, signal),
    createButton("Rename", () => openRenameDialog(route, record), { class: "requires-write" }),
    deleteButton,
  ];
  const origin = [record.label && [isolateText(record.name), " · "], formatDateTime(record.created_at)];
  return createElement(
    "tr",
    {},
    createElement(
      "td",
      {},
      createElement("b", {}, isolateText(name)),
      createElement("small", {}, origin),
      createElement("small", {}, record.id),
    ),
    createElement(
      "td",
      {},
      describe(record),
      notes.length > 0 && createDisclosure(formatCount(notes.length, notesNoun), createElement("ul", {}, notes)),
    ),
    createElement("td", {}, createElement("div", { class: "actions" }, actions)),
  );
}

function openRenameDialog(route, record) {
  const control = createElement("input", { value: record.label, placeholder: record.name });
  openDialog({
    title: "Rename",
    content: createField("label", control, { label: "Name", hint: "Leave it empty to use the file's name." }).element,
    submitLabel: "Save",
    submit: () =>
      sendRequest(route, { method: "PATCH", body: { label: control.value.trim() || null } }).then(renderRoute),
  });
}
