// Reads fields' types, ranges, defaults and help from the service's OpenAPI document.

import { readResource } from "./api.js";
import { formatNumber, formatSentence, getFieldLabel } from "./format.js";

const MAX_DISPLAYED_BOUND = 1e9; // larger bounds only reflect the integer type
const FIELD_NAME_PATTERN = /\b(?:min|max|guard)_\w+/g;
let openApiDocument = null;

// Returns the JSON Schema of each field of a POST route's body, by name.
export async function loadBodyFields(route, signal, mediaType = "application/json") {
  openApiDocument ??= await readResource("openapi.json", signal);
  return getProperties(openApiDocument.paths[`/${route}`].post.requestBody.content[mediaType].schema);
}

export function getProperties(schema) {
  return listVariants(schema).find((variant) => variant.properties).properties;
}

function listVariants(schema) {
  return schema.anyOf?.flatMap(listVariants) ?? (schema.type === "null" ? [] : [schema]);
}

// Returns what a value of `schema` may be. For a list, the other keys describe its elements.
export function describeType(schema) {
  const variants = listVariants(schema);
  const list = variants.find((variant) => variant.type === "array");
  if (list) return { ...describeType(list.items), isList: true };
  const getChoices = (variant) => variant.enum ?? ("const" in variant ? [variant.const] : []);
  const openVariants = variants.filter((variant) => getChoices(variant).length === 0);
  const isText = openVariants.some((variant) => variant.type === "string");
  const numberTypes = isText ? ["number"] : ["integer", "number"]; // an id may be an integer, but 007 must stay text
  return {
    choices: variants.flatMap(getChoices),
    isBoolean: openVariants.some((variant) => variant.type === "boolean"),
    isText,
    range: openVariants.find((variant) => numberTypes.includes(variant.type)),
  };
}

export function describeField(schema) {
  const { choices, range } = describeType(schema);
  const allowedValues = range ? [describeRange(range), ...choices].filter(Boolean).join(", or ") : "";
  const description = schema.description?.replace(FIELD_NAME_PATTERN, (name) => `“${getFieldLabel(name)}”`);
  return [description, allowedValues].filter(Boolean).map(formatSentence).join(" ");
}

function describeRange({ minimum, maximum, exclusiveMinimum, exclusiveMaximum }) {
  if (minimum !== undefined && maximum < MAX_DISPLAYED_BOUND)
    return `from ${formatNumber(minimum)} to ${formatNumber(maximum)}`;
  const bounds = { "at least": minimum, above: exclusiveMinimum, "at most": maximum, below: exclusiveMaximum };
  const displayedBounds = Object.entries(bounds).filter(([, bound]) => bound < MAX_DISPLAYED_BOUND);
  return displayedBounds.map(([relation, bound]) => `${relation} ${formatNumber(bound)}`).join(" and ");
}
