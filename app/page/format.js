// Formats numbers, times, field names and messages.

const FIELD_LABELS = {
  allowed_items: "Allowed new items",
  arch: "Architecture",
  budget: "Number of edits",
  checkpoint: "Checkpoint",
  data: "Interactions",
  dataset: "Log",
  edits: "Kinds of edit",
  extra: "Side files",
  items: "Item ids",
  k: "Cut-off k",
  k_core: "k-core",
  key: "API key",
  max_len: "Maximum length",
  nearest: "Nearest items",
  next_item: "Item to demote",
  sequence: "History",
  settings: "Model settings",
  target: "Item to promote",
  targets: "Number of targets",
  titles: "Item titles",
  universal: "One payload for all users",
  user: "User id",
};
const WORD_SPELLINGS = { max: "maximum", min: "minimum", ndcg: "NDCG", recall: "Recall" };
const TIME_UNITS = [
  ["h", 3600],
  ["min", 60],
];
const dateTimeFormat = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

export function capitalizeText(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

// A message that starts with an identifier, such as `max_len`, keeps its case.
export function formatSentence(text) {
  return text.replace(/^[a-z]+[ ,:]/, capitalizeText).replace(/[^.!?…]$/, "$&.");
}

export function formatIdentifier(name) {
  return capitalizeText(
    name
      .split(/[_-]/)
      .map((word) => WORD_SPELLINGS[word] ?? word)
      .join(" "),
  );
}

// `path` may name a nested key or an array index, as in settings.max_len or budget.0.
export function getFieldLabel(path) {
  const name = path.split(".").findLast((part) => !/^\d+$/.test(part));
  return FIELD_LABELS[name] ?? formatIdentifier(name);
}

// Replaces the API's field names in an error message with the labels that the console shows.
export function formatErrorMessage(message, fields = [], getLabel = getFieldLabel) {
  for (const { field } of fields) {
    const label = `“${getLabel(field)}”`;
    // A placeholder such as =N is omitted, and an actual value is kept.
    const reference = new RegExp(`\`${RegExp.escape(field)}\`(?:=[A-Z]+\\b|(=))?`, "g");
    message = message.replace(reference, (_, equalsSign) => (equalsSign ? `${label} = ` : label));
    const name = field.split(".").at(-1);
    const unquotedName = new RegExp(`(?<= )${RegExp.escape(name)}(?=[.,]?(?: |$))`, "g");
    if (name.includes("_")) message = message.replace(unquotedName, label); // any other name may be an ordinary word
    const prefix = new RegExp(
      `(^|; )(${RegExp.escape(field)}|${RegExp.escape(field.replace(/^options\./, ""))}): `,
      "g",
    );
    message = message.replace(prefix, (_, separator) => `${separator}${label}: `);
  }
  return formatSentence(message);
}

export function formatNumber(value) {
  return value.toLocaleString("en");
}

export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function formatScore(value) {
  return value.toFixed(3);
}

export function formatPercent(share) {
  return `${(100 * share).toFixed(1)}%`;
}

export function formatDateTime(timestamp) {
  return dateTimeFormat.format(new Date(timestamp));
}

export function formatDuration(seconds) {
  const [unit, size] = TIME_UNITS.find(([, unitSeconds]) => seconds >= 2 * unitSeconds) ?? ["s", 1];
  return `${Math.ceil(seconds / size)} ${unit}`;
}
