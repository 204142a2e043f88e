// The parts that describe a job: its outcome, progress, metrics, settings and actions.

import { isUnfinished, sendRequest } from "./api.js";
import { createConfirmButton } from "./dialogs.js";
import { createElement, isolateText } from "./dom.js";
import {
  capitalizeText,
  formatDuration,
  formatErrorMessage,
  formatNumber,
  formatPercent,
  formatScore,
  getFieldLabel,
} from "./format.js";

export const KIND_LABELS = {
  audit: "Audit",
  harden: "Hardening",
  train: "Training",
  extract: "Extraction",
  "debug-data": "Debugging",
  attack: "Attack",
};
export const VERDICT_LABELS = { pass: "Passed", fail: "Failed", inconclusive: "Inconclusive", not_gated: "Not gated" };
// "Succeeded" and "Failed" are avoided because they could be mistaken for a verdict.
export const STATUS_LABELS = {
  queued: "Queued",
  running: "Running",
  succeeded: "Finished",
  failed: "Error",
  cancelled: "Cancelled",
};

export function getOutcomeLabel({ verdict, status }) {
  return VERDICT_LABELS[verdict] ?? STATUS_LABELS[status];
}

export function renderOutcome(job) {
  return createElement("span", { class: `status ${job.verdict ?? job.status}` }, getOutcomeLabel(job));
}

export function renderTitle({ kind, inputs }, uploads) {
  const [first, second] = [inputs.model, inputs.dataset].filter(Boolean).map((id) => isolateText(uploads.getName(id)));
  return [KIND_LABELS[kind], ["train", "attack"].includes(kind) ? " on " : " of ", first, second && [" on ", second]];
}

export function renderProgress({ status, progress }) {
  if (status !== "running" || !progress) {
    return [
      createElement("progress", { "aria-label": "Progress" }),
      createElement("small", {}, status === "queued" ? "Waiting for a worker" : "Starting"),
    ];
  }
  const { stage, done, total, seconds_left } = progress;
  const count = total > 1 ? `: ${formatNumber(done)} of ${formatNumber(total)}` : "";
  const timeLeft = seconds_left ? `, about ${formatDuration(seconds_left)} left` : "";
  return [
    createElement("progress", { max: total || 1, value: done, "aria-label": "Progress" }),
    createElement("small", {}, capitalizeText(stage) + count + timeLeft),
  ];
}

export function formatJobError(job) {
  return formatErrorMessage(job.error, job.error_fields);
}

// Returns [label, text] pairs.
export function listMetrics({ kind, summary }) {
  const metrics = summary?.metrics ?? {};
  const formatChange = (before, after) => `${formatScore(metrics[before])} → ${formatScore(metrics[after])}`;
  if ("attacked_ndcg_after" in metrics) {
    return ["attacked", "clean"].map((state) => [
      `${capitalizeText(state)} NDCG`,
      formatChange(`${state}_ndcg_before`, `${state}_ndcg_after`),
    ]);
  }
  if (kind === "train" && "clean_ndcg" in metrics) return [["NDCG@10", formatScore(metrics.clean_ndcg)]];
  if ("agreement_at_10" in metrics) return [["Top 10 agreement", formatPercent(metrics.agreement_at_10)]];
  if (!("attacked_ndcg" in metrics)) {
    return (summary?.checks ?? [])
      .filter((check) => check.status === "fail")
      .map(({ limit }) => [getFieldLabel(limit), "not met"]);
  }
  return [
    [`NDCG@${metrics.k}`, formatChange("clean_ndcg", "attacked_ndcg")],
    "ndcg_drop" in metrics && ["Drop", formatPercent(metrics.ndcg_drop) + (metrics.exact_share < 1 ? " or more" : "")],
    "target_exposure" in metrics && ["Target exposure", formatPercent(metrics.target_exposure)],
  ].filter(Boolean);
}

// Returns a text for each setting and limit that the request stated.
export function describeSettings({ limits = {}, baseline, ...settings }) {
  const formatValue = (value) => (value.count ? `${formatNumber(value.count)} values` : [value].flat().join(", "));
  const entries = Object.entries({ ...settings, ...limits }).filter(([, value]) => value !== null);
  const texts = entries.map(([name, value]) => {
    const [, direction, measure] = (name in limits && name.match(/^(min|max)_(.*)/)) || [];
    if (direction) return `${getFieldLabel(measure)} ${direction === "min" ? "≥" : "≤"} ${value}`;
    return value === true ? getFieldLabel(name) : `${getFieldLabel(name)}: ${formatValue(value)}`;
  });
  return baseline ? [...texts, "With a baseline"] : texts;
}

export function renderSettings(job) {
  const texts = describeSettings(job.settings);
  const tags = (texts.length > 0 ? texts : ["Default settings"]).map((text) =>
    createElement("li", {}, isolateText(text)),
  );
  return createElement("ul", { class: "tags", "aria-label": "Settings" }, tags);
}

// Returns the button that cancels an unfinished job, or deletes a finished one. `onDone` is called afterwards.
export function createRemovalButton(job, onDone) {
  if (isUnfinished(job)) {
    return createConfirmButton("Cancel job", {
      title: "Cancel this job?",
      message: "It will have no report. Training and hardening keep their best model so far.",
      closeLabel: "Keep running",
      submit: () => sendRequest(`jobs/${job.id}/cancel`, { method: "POST" }).then(onDone),
    });
  }
  return createConfirmButton("Delete", {
    title: "Delete this job?",
    message: "Its report and files will be removed permanently. A model that it made is kept.",
    submit: () => sendRequest(`jobs/${job.id}`, { method: "DELETE" }).then(onDone),
  });
}
