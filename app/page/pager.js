// Splits a list into pages. The page number is the URL's `page` parameter.

import { createElement, createLinkButton } from "./dom.js";
import { formatNumber } from "./format.js";
import { buildHref } from "./router.js";

const PAGE_SIZE = 20;

function getPageNumber(query) {
  return Math.max(1, Number.parseInt(query.page, 10) || 1);
}

export function getPageRange(query) {
  return { offset: (getPageNumber(query) - 1) * PAGE_SIZE, limit: PAGE_SIZE };
}

export function createPager(path, query, total) {
  const { offset } = getPageRange(query);
  if (offset === 0 && total <= PAGE_SIZE) return null;
  const createLink = (label, step) =>
    createLinkButton(label, buildHref(path, { ...query, page: getPageNumber(query) + step }));
  const end = Math.min(offset + PAGE_SIZE, total);
  const range =
    offset < total
      ? `${formatNumber(offset + 1)} to ${formatNumber(end)} of ${formatNumber(total)}`
      : "This page is empty";
  return createElement(
    "nav",
    { class: "actions pager", "aria-label": "Pages" },
    createElement("span", { class: "muted" }, range),
    offset > 0 && createLink("Newer", -1),
    end < total && createLink("Older", 1),
  );
}
