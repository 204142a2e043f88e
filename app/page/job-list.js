// The paged list of jobs, which polls their progress.

import { buildUrl, isUnfinished, readResource, sleep, waitForNextPoll } from "./api.js";
import {
  createCard,
  createElement,
  createEmptyState,
  createHeading,
  createLinkButton,
  createTable,
  setChildren,
} from "./dom.js";
import { createFieldGrid, createSelectField, getValues, setValues } from "./fields.js";
import { formatDateTime } from "./format.js";
import {
  createRemovalButton,
  formatJobError,
  KIND_LABELS,
  listMetrics,
  renderOutcome,
  renderProgress,
  renderSettings,
  renderTitle,
  STATUS_LABELS,
  VERDICT_LABELS,
} from "./job-summary.js";
import { createPager, getPageRange } from "./pager.js";
import { navigateTo, renderRoute } from "./router.js";
import { Uploads } from "./uploads.js";

const IDLE_POLL_INTERVAL_MS = 5000;
const OTHER_JOBS = { train: "Train a model", extract: "Test extraction", "debug-data": "Debug a log" };

export async function renderJobList({ query, signal, runInBackground }) {
  const { kind, model, dataset, outcome } = query;
  const url = buildUrl("jobs", {
    kind,
    model,
    dataset,
    [outcome in VERDICT_LABELS ? "verdict" : "status"]: outcome,
    ...getPageRange(query),
  });
  let [page, uploads] = await Promise.all([readResource(url, signal), Uploads.load(signal)]);
  const filters = createFilters(query, uploads);
  const container = createElement("div");
  const renderPage = () => {
    if (page.total === 0 && !(kind || model || dataset || outcome))
      return setChildren(container, renderIntroduction(uploads));
    const body = createElement(
      "tbody",
      {},
      page.items.map((job) => renderRow(job, uploads)),
    );
    const table =
      page.total > 0
        ? createTable(["Job", "Result", "Metrics", "Settings", "Actions"], body)
        : createElement("p", {}, "No job matches these filters.");
    setChildren(container, createCard(null, filters, table, createPager("/jobs", query, page.total)));
  };
  renderPage();

  // Progress is updated in place, so that polling does not move the focus.
  const serializeStates = ({ items }) => items.map((job) => `${job.id} ${job.status}`).join();
  runInBackground(async () => {
    while (true) {
      await (page.items.some(isUnfinished) ? waitForNextPoll(signal) : sleep(IDLE_POLL_INTERVAL_MS, signal));
      const previousStates = serializeStates(page);
      page = await readResource(url, signal);
      if (serializeStates(page) !== previousStates) {
        uploads = await Uploads.load(signal);
        renderPage();
      }
      for (const job of page.items.filter(isUnfinished))
        setChildren(container.querySelector(`#${job.id} .metrics`), renderProgress(job));
    }
  });

  const otherLinks = Object.entries(OTHER_JOBS).map(([name, label]) => createLinkButton(label, `#/new/${name}`));
  return [
    createHeading(
      "Jobs",
      "Every audit and other run, newest first.",
      createLinkButton("New audit", "#/new/audit", "primary requires-write"),
    ),
    container,
    createElement(
      "div",
      { class: "actions requires-write" },
      createElement("span", { class: "muted" }, "Other jobs"),
      otherLinks,
    ),
  ];
}

function renderIntroduction(uploads) {
  const explanation = createElement(
    "p",
    {},
    "An audit shows how far a few edits to users' histories can move your model's recommendations.",
  );
  const link = createLinkButton("Start the first audit", "#/new/audit", "primary requires-write");
  return uploads.renderMissingKinds(["dataset", "model"]) ?? createEmptyState("No jobs yet", explanation, link);
}

function createFilters(query, uploads) {
  const fields = {
    kind: createSelectField("kind", [["", "all"], ...Object.entries(KIND_LABELS)]),
    outcome: createSelectField("outcome", [["", "all"], ...Object.entries({ ...VERDICT_LABELS, ...STATUS_LABELS })], {
      label: "Result",
    }),
    model: uploads.createSelectField("model", "model", { emptyText: "all" }),
    dataset: uploads.createSelectField("dataset", "dataset", { emptyText: "all" }),
  };
  setValues(fields, query);
  return createElement("search", { onchange: () => navigateTo("/jobs", getValues(fields)) }, createFieldGrid(fields));
}

function renderRow(job, uploads) {
  const link = createElement("a", { href: `#/jobs/${job.id}` }, renderTitle(job, uploads));
  const metrics = listMetrics(job).map(([label, text]) =>
    createElement("div", {}, createElement("span", {}, label), " ", createElement("b", {}, text)),
  );
  const error = job.error && createElement("small", {}, formatJobError(job));
  return createElement(
    "tr",
    { id: job.id },
    createElement("td", { class: "title" }, link, createElement("small", {}, formatDateTime(job.created_at))),
    createElement("td", { class: "outcome" }, renderOutcome(job)),
    createElement("td", { class: "metrics" }, isUnfinished(job) ? renderProgress(job) : [metrics, error]),
    createElement("td", {}, renderSettings(job)),
    createElement("td", {}, createElement("div", { class: "actions" }, createRemovalButton(job, renderRoute))),
  );
}
