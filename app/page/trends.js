// Plots the audits' gated measures over time. Only audits with the same threat and protocol share a plot.

import { listAllRecords } from "./api.js";
import { createChart } from "./chart.js";
import { createCard, createElement, createEmptyState, createHeading, createLinkButton } from "./dom.js";
import { createFieldGrid, createSelectField, getValues, omitKeys, setValues } from "./fields.js";
import { formatCount, formatDateTime, formatIdentifier, formatPercent, formatScore, getFieldLabel } from "./format.js";
import { describeSettings, VERDICT_LABELS } from "./job-summary.js";
import { navigateTo } from "./router.js";
import { Uploads } from "./uploads.js";

// These set the sample, the search limits or the output, and do not change the definition of a measure.
const NON_THREAT_SETTINGS = [
  "limits",
  "baseline",
  "users",
  "examples",
  "since",
  "seed",
  "controls",
  "exact_limit",
  "survey_limit",
  "max_candidates",
];
const HEADLINE_METRICS = ["ndcg_drop", "attacked_ndcg", "target_exposure"];
const SCORE_PATTERN = /_ndcg$|^max_regression$/; // the other measures are shares

export async function renderTrends({ query, signal }) {
  const [audits, uploads] = await Promise.all([
    listAllRecords("jobs", { kind: "audit", status: "succeeded" }, signal),
    Uploads.load(signal),
  ]);
  const heading = createHeading("Trends", "Each gated measure, audit by audit. Select a point to open its report.");
  const groups = Map.groupBy(
    audits.filter((job) => job.summary),
    describeThreat,
  );
  if (groups.size === 0) {
    return [
      heading,
      createEmptyState(
        "No finished audits yet",
        createLinkButton("Start an audit", "#/new/audit", "primary requires-write"),
      ),
    ];
  }
  const fields = {
    threat: createSelectField(
      "threat",
      [...groups].map(([threat, jobs]) => [threat, `${threat} (${formatCount(jobs.length, "audit")})`]),
      { label: "Settings" },
    ),
    dataset: uploads.createSelectField("dataset", "dataset", { emptyText: "all" }),
  };
  setValues(fields, query);
  const { threat, dataset } = getValues(fields);
  const jobs = (groups.get(threat) ?? []).filter((job) => !dataset || job.inputs.dataset === dataset).reverse();
  const filters = createElement(
    "search",
    { onchange: () => navigateTo("/trends", getValues(fields)) },
    createFieldGrid(fields),
  );
  const gatedCharts = renderCharts(jobs.flatMap(listCheckPoints), uploads);
  const headlineCharts = renderCharts(jobs.flatMap(listHeadlinePoints), uploads);
  const legend = createElement(
    "p",
    { class: "muted" },
    "A circle passed, a cross failed and a diamond is inconclusive. The dashed line is the limit.",
  );
  return [
    heading,
    createCard(null, filters),
    createCard(
      "Gated measures",
      gatedCharts ? [legend, gatedCharts] : createElement("p", {}, "None of these audits has a limit or a baseline."),
    ),
    headlineCharts && createCard("Main metrics", headlineCharts),
  ];
}

function describeThreat(job) {
  return describeSettings(omitKeys(job.settings, NON_THREAT_SETTINGS)).sort().join(" · ") || "Default settings";
}

function listCheckPoints(job) {
  const measuredChecks = job.summary.checks.filter(({ value }) => value !== null);
  const points = measuredChecks.map(({ limit, measure, budget, ...check }) => {
    const name = measure ? `${formatIdentifier(measure)}: regression` : getFieldLabel(limit.replace(/^(min|max)_/, ""));
    const title = limit === "min_clean_ndcg" ? name : `${name}, ${formatCount(budget, "edit")}`;
    return [title, { ...check, job, key: limit, title }];
  });
  return [...new Map(points).values()]; // the clean NDCG has an identical check for each budget
}

function listHeadlinePoints(job) {
  const { metrics } = job.summary;
  return HEADLINE_METRICS.filter((key) => key in metrics).map((key) => ({
    job,
    key,
    title: formatIdentifier(key),
    value: metrics[key],
  }));
}

function renderCharts(points, uploads) {
  const charts = [...Map.groupBy(points, ({ title }) => title)].map(([title, series]) => {
    const formatValue = SCORE_PATTERN.test(series[0].key) ? formatScore : formatPercent;
    const chartPoints = series.map(({ job, value, bound, status }) => {
      const outcome = status ? `, limit ${formatValue(bound)}, ${VERDICT_LABELS[status]}` : "";
      const label = `${uploads.getName(job.inputs.model)}, ${formatDateTime(job.created_at)}: ${formatValue(value)}${outcome}`;
      return { value, bound, status, label, time: job.created_at, href: `#/jobs/${job.id}` };
    });
    return createChart(title, chartPoints, formatValue);
  });
  return charts.length > 0 && createElement("div", { class: "charts" }, charts);
}
