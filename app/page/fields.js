// Form fields. Each is {element, control, getValue, setValue}, where `undefined` means the server's default.

import { ApiError } from "./api.js";
import { createElement, generateId } from "./dom.js";
import { getFieldLabel } from "./format.js";
import { describeField, describeType } from "./schema.js";

// `path` is the field's name in the API, which errors reference.
export function createField(path, control, { label = getFieldLabel(path), hint, ...accessors } = {}) {
  const isGroup = control.role === "group";
  const labelElement = createElement(isGroup ? "span" : "label", { id: generateId(), class: "label" }, label);
  const hintElement = hint ? createElement("small", { id: generateId() }, hint) : null;
  if (isGroup) control.setAttribute("aria-labelledby", labelElement.id);
  else labelElement.htmlFor = Object.assign(control, { id: generateId(), name: path }).id;
  if (hint) control.setAttribute("aria-describedby", hintElement.id);
  return {
    element: createElement("div", { class: "field", "data-field": path }, labelElement, control, hintElement),
    control,
    getValue: () => control.value || undefined,
    setValue: (value) => (control.value = value ?? ""),
    ...accessors,
  };
}

// `choices` holds [value, text] pairs. A value that is not among them, such as a deleted model's id, is added: selecting
// another in its place could start a job with the wrong input.
export function createSelectField(path, choices, { defaultValue, ...options } = {}) {
  const control = createElement(
    "select",
    {},
    choices.map(([value, text]) => new Option(text, value)),
  );
  const setValue = (value) => {
    const index = value == null || value === defaultValue ? 0 : choices.findIndex(([choice]) => choice === value);
    if (index === -1) {
      choices = [...choices, [value]];
      control.add(new Option(`Not available: ${value}`, value));
    }
    control.selectedIndex = index === -1 ? choices.length - 1 : index;
  };
  const getValue = () => (control.value ? choices[control.selectedIndex][0] : undefined);
  return createField(path, control, { getValue, setValue, ...options });
}

export function createFileField(path, attributes, options) {
  const control = createElement("input", { type: "file", ...attributes });
  return createField(path, control, { getValue: () => [...control.files], ...options });
}

// Returns a field for each entry of `schemas`, by name.
export function createSchemaFields(schemas, pathPrefix = "") {
  return Object.fromEntries(
    Object.entries(schemas).map(([name, schema]) => [name, createSchemaField(pathPrefix + name, schema)]),
  );
}

function createSchemaField(path, schema) {
  const type = describeType(schema);
  const hint = describeField(schema);
  if (type.isBoolean && schema.default != null) return createCheckboxField(path, schema.default, hint);
  if (type.isText || type.range) return createTextField(path, type, schema.default, hint);
  if (type.isList) return createCheckboxGroup(path, type.choices, schema.default ?? [], hint);
  const choices = type.isBoolean
    ? [
        [true, "yes"],
        [false, "no"],
      ]
    : type.choices.map((choice) => [choice, choice]);
  const otherChoices = choices.filter(([value]) => value !== schema.default);
  return createSelectField(path, [["", schema.default ?? "automatic"], ...otherChoices], {
    hint,
    defaultValue: schema.default,
  });
}

function createCheckboxField(path, defaultValue, hint) {
  const control = createElement("input", { type: "checkbox", checked: defaultValue });
  const getValue = () => (control.checked === defaultValue ? undefined : control.checked);
  return createField(path, control, { hint, getValue, setValue: (value) => (control.checked = value ?? defaultValue) });
}

function createCheckboxGroup(path, choices, defaultValues, hint) {
  const checkboxes = choices.map((value) =>
    createElement("input", { type: "checkbox", value, checked: defaultValues.includes(value) }),
  );
  const labels = checkboxes.map((checkbox) => createElement("label", {}, checkbox, checkbox.value));
  const getValue = () => {
    const values = checkboxes.filter((checkbox) => checkbox.checked).map((checkbox) => checkbox.value);
    return new Set(values).symmetricDifference(new Set(defaultValues)).size > 0 ? values : undefined;
  };
  const setValue = (values) =>
    checkboxes.forEach((checkbox) => (checkbox.checked = (values ?? defaultValues).includes(checkbox.value)));
  return createField(path, createElement("div", { role: "group" }, labels), { hint, getValue, setValue });
}

// Text that is not a number is sent unchanged, for the server to validate.
function createTextField(path, { isList, isText, range }, defaultValue, hint) {
  const attributes = {
    placeholder: formatValue(defaultValue),
    autocomplete: "off",
    autocapitalize: "off",
    spellcheck: "false",
  };
  const control =
    isList && isText ? createElement("textarea", { rows: 1, ...attributes }) : createElement("input", attributes);
  const parseScalar = (text) => (range && Number.isFinite(Number(text)) ? Number(text) : text);
  const getValue = () => {
    const text = control.value.trim();
    if (text) return isList ? parseList(path, text).map(parseScalar) : parseScalar(text);
  };
  const setValue = (value) => (control.value = formatValue(value));
  return createField(path, control, {
    hint: isList ? `${hint} Separate values with commas.` : hint,
    getValue,
    setValue,
  });
}

// A list is written as a JSON array if splitting would not restore it.
function formatValue(value) {
  if (!Array.isArray(value)) return String(value ?? "");
  return value.some((element) => /[,\n\r]|^[\s[]|\s$/.test(element)) ? JSON.stringify(value) : value.join(", ");
}

function parseList(path, text) {
  if (!text.startsWith("["))
    return text
      .split(/[,\n]/)
      .map((element) => element.trim())
      .filter(Boolean);
  try {
    return JSON.parse(text);
  } catch {
    throw new ApiError(`${path}: a value that starts with [ must be a JSON array`, { fields: [{ field: path }] });
  }
}

export function getValues(fields) {
  const entries = Object.entries(fields).map(([name, field]) => [name, field.getValue()]);
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}

export function setValues(fields, values) {
  for (const [name, field] of Object.entries(fields)) field.setValue(values[name]);
}

// Lays out the entries of `fields` that `names` lists.
export function createFieldGrid(fields, names = Object.keys(fields)) {
  return createElement(
    "div",
    { class: "fields" },
    names.map((name) => fields[name]?.element),
  );
}

export function omitKeys(object, names) {
  return Object.fromEntries(Object.entries(object).filter(([name]) => !names.includes(name)));
}
