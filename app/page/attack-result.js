// One attack's edits, and the top items before and after it.

import { createCard, createElement } from "./dom.js";
import { formatCount, formatNumber } from "./format.js";
import { renderItem } from "./items.js";

const CONTEXT_ITEM_COUNT = 2; // on each side of an edit
const RECENT_ITEM_COUNT = 7;
const EDIT_NOUNS = { substitute: "substitution", insert: "insertion", delete: "deletion" };

// Returns the ids that renderAttackResult shows.
export function listResultItems(result) {
  const shownHistory = result.sequence.filter((_, position) => isPositionShown(result, position));
  return [
    result.target ?? result.next_item,
    ...shownHistory,
    ...result.edits.map((edit) => edit.new),
    ...result.top_before,
    ...result.top_after,
  ];
}

export function renderAttackResult(result, titles) {
  const rankedId = result.target ?? result.next_item;
  const formatRank = (rank) => (rank === null ? "hidden" : `rank ${formatNumber(rank)}`);
  const renderTopItems = (phase, ids, otherIds, changeLabel) => {
    const renderEntry = (id) => {
      const marker = !otherIds.includes(id) && [
        " ",
        createElement("span", { class: `marker ${changeLabel}` }, changeLabel),
      ];
      return createElement("li", { class: id === rankedId && "ranked" }, renderItem(id, titles), marker);
    };
    return renderColumn(`Top ${ids.length} ${phase}`, "ol", ids.map(renderEntry));
  };
  const rankChange = `: from ${formatRank(result.clean_rank)} to ${formatRank(result.attacked_rank)}`;
  return createCard(
    [result.target === null ? "Demoting " : "Promoting ", renderItem(rankedId, titles), rankChange],
    createElement("p", { class: "muted" }, describeExactness(result)),
    isHiddenAsSeen(result, rankedId) &&
      createElement(
        "p",
        { class: "muted" },
        "This item is in the history. It has a rank, but the lists omit seen items by default.",
      ),
    (result.findings ?? []).map(({ message }) => createElement("p", {}, message)),
    createElement(
      "div",
      { class: "lists" },
      renderColumn("History, oldest first", "ul", renderHistory(result, titles)),
      renderTopItems("before", result.top_before, result.top_after, "left"),
      renderTopItems("after", result.top_after, result.top_before, "new"),
    ),
  );
}

function isHiddenAsSeen({ sequence, top_before, top_after }, id) {
  return sequence.includes(id) && !top_before.includes(id) && !top_after.includes(id);
}

function describeExactness({ edits, exact, k }) {
  const noEditNote =
    edits.length > 0 ? "" : "No legal edit was found that helps the attacker; a lower similarity allows more. ";
  return (
    noEditNote + (exact ? `Exact for NDCG@${k}, under this threat alone.` : "Not exact: a worse attack may exist.")
  );
}

function renderColumn(title, tag, entries) {
  return createElement("div", {}, createElement("h4", {}, title), createElement(tag, {}, entries));
}

function isPositionShown({ sequence, edits }, position) {
  return (
    position >= sequence.length - RECENT_ITEM_COUNT ||
    edits.some((edit) => Math.abs(edit.position - position) <= CONTEXT_ITEM_COUNT)
  );
}

// `edit.position` indexes the clean history. An insertion precedes that index, so sequence.length is an append.
function renderHistory(result, titles) {
  const entries = [];
  let skippedCount = 0;
  for (const [position, id] of [...result.sequence, null].entries()) {
    if (!isPositionShown(result, position)) {
      skippedCount++;
      continue;
    }
    if (skippedCount > 0)
      entries.push(createElement("li", { class: "muted" }, `… ${formatCount(skippedCount, "item")} …`));
    skippedCount = 0;
    const edits = result.edits.filter((edit) => edit.position === position);
    const replacement = edits.find(({ op }) => op !== "insert");
    entries.push(...edits.filter(({ op }) => op === "insert").map((edit) => renderEdit(edit, titles)));
    if (id !== null)
      entries.push(replacement ? renderEdit(replacement, titles) : createElement("li", {}, renderItem(id, titles)));
  }
  return entries;
}

function renderEdit(edit, titles) {
  const renderLine = (tag, id) => id !== null && [createElement(tag, {}, renderItem(id, titles)), createElement("br")];
  const similarity = edit.similarity === null ? "" : `, similarity ${edit.similarity.toFixed(2)}`;
  const note = createElement("small", {}, EDIT_NOUNS[edit.op] + similarity);
  return createElement("li", { class: "edit" }, renderLine("del", edit.old), renderLine("ins", edit.new), note);
}
