// Modal dialogs: confirmations, small forms and downloads.

import { readResource } from "./api.js";
import { createButton, createElement, generateId, isolateText } from "./dom.js";
import { createForm, runFormAction } from "./forms.js";
import { formatNumber } from "./format.js";

// The dialog closes once `submit` succeeds, and otherwise shows its error.
export function openDialog({ title, content, submitLabel, submit, closeLabel = "Cancel" }) {
  const heading = createElement("h2", { id: generateId() }, title);
  const dialog = createElement("dialog", { "aria-labelledby": heading.id, onclose: () => dialog.remove() }, heading);
  const extraButtons =
    closeLabel && createButton(closeLabel, () => dialog.close(), { autofocus: !content.matches(".field") });
  const submitAndClose = async () => {
    await submit();
    dialog.close();
  };
  dialog.append(createForm([content], submitLabel, submitAndClose, { extraButtons }));
  addEventListener("hashchange", () => dialog.close(), { once: true });
  document.body.append(dialog);
  dialog.showModal();
}

// `options` are those of openDialog, with `message` for its content.
export function createConfirmButton(label, { message, ...options }) {
  const openConfirmation = () => openDialog({ content: createElement("p", {}, message), submitLabel: label, ...options });
  return createButton(label, openConfirmation, { class: "requires-write" });
}

// `route` is that of a job or a model.
export function createDownloadButton(route, signal) {
  return createButton("Download", async () => {
    const files = await readResource(`${route}/files`, signal).catch(() => []);
    const renderFile = ({ name, size }) => {
      const download = () => runFormAction(list.closest("form"), () => downloadFile(route, name, signal));
      const sizeText = createElement("small", {}, `${formatNumber(Math.ceil(size / 1024))} KB`);
      return createElement("li", {}, createButton(isolateText(name), download, { class: "link" }), sizeText);
    };
    const list = createElement(
      "ul",
      { class: "rows" },
      files.length > 0 ? files.map(renderFile) : "There are no files.",
    );
    openDialog({ title: "Download a file", content: list, submitLabel: "Done", submit: () => {}, closeLabel: null });
  });
}

// A plain link cannot send the Authorization header.
async function downloadFile(route, name, signal) {
  const href = URL.createObjectURL(
    await readResource(`${route}/files/${encodeURIComponent(name)}`, signal, { asBlob: true }),
  );
  createElement("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
