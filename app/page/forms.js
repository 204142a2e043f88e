// Allows one submission of a form at a time, saves its draft, and shows each error at the field that it names.

import { createElement, generateId } from "./dom.js";
import { getValues, setValues } from "./fields.js";
import { formatErrorMessage, getFieldLabel } from "./format.js";

// `submit` receives the headers that make its request idempotent, so that a retry after a lost response is safe.
export function createForm(children, submitLabel, submit, { busyLabel = "", extraButtons = [] } = {}) {
  const button = createElement("button", { class: "primary" }, submitLabel);
  const status = createElement("span", { class: "muted", role: "status" });
  const form = createElement(
    "form",
    {},
    children,
    createElement("div", { class: "actions submit" }, button, extraButtons, status),
  );
  const headers = { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
  let isSubmitting = false;
  const setBusy = (isBusy) => {
    isSubmitting = isBusy;
    button.ariaDisabled = isBusy; // unlike `disabled`, it keeps the focus
    status.textContent = isBusy ? busyLabel : "";
  };
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (isSubmitting) return;
    setBusy(true);
    await runFormAction(form, () => submit(headers));
    setBusy(false);
  });
  return form;
}

export async function runFormAction(form, action) {
  form.querySelector("[role=alert]")?.remove();
  for (const control of form.querySelectorAll("[aria-invalid]")) control.ariaInvalid = null;
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") showFormError(form, error);
  }
}

export function showFormError(form, { message, fields = [] }) {
  const getLabel = (path) => findField(form, path)?.querySelector(".label").textContent ?? getFieldLabel(path);
  const alert = createElement("p", { role: "alert", id: generateId() }, formatErrorMessage(message, fields, getLabel));
  const elements = fields.map(({ field }) => findField(form, field)).filter(Boolean);
  const controls = elements.map((element) => element.querySelector("input, select, textarea"));
  for (const control of controls) {
    control.closest("details")?.setAttribute("open", "");
    control.ariaInvalid = "true";
    control.setAttribute("aria-errormessage", alert.id);
  }
  if (elements.length > 0) elements[0].after(alert);
  else form.querySelector(".submit").before(alert);
  controls[0]?.focus();
  alert.scrollIntoView({ block: "nearest" });
}

// The API may name an element of a field (budget.0), a field inside the policy, or a setting without its prefix.
function findField(form, path) {
  const name = path.replace(/^policy\./, "").replace(/\.\d+$/, "");
  const elements = [...form.querySelectorAll("[data-field]")];
  return (
    elements.find(({ dataset }) => dataset.field === name) ??
    elements.find(({ dataset }) => dataset.field.endsWith(`.${name}`))
  );
}

// Fills `fields` from the draft in this history entry, or else from `initialValues`. Returns a function that saves it.
export function bindDraft(form, fields, initialValues) {
  setValues(fields, history.state?.draft ?? initialValues);
  for (const field of Object.values(fields)) {
    if (field.getValue() !== undefined) field.element.closest("details")?.setAttribute("open", "");
  }
  const saveDraft = () => {
    try {
      history.replaceState({ draft: getValues(fields) }, "");
    } catch {
      // A field is invalid, which submitting reports, or the browser limits the size or rate of updates.
    }
  };
  form.addEventListener("change", saveDraft);
  return saveDraft;
}
