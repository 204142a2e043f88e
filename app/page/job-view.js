// One job: its progress while it runs, and then its report and next steps.

import { isUnfinished, readResource, waitForJob } from "./api.js";
import { renderAttackResult } from "./attack-result.js";
import { createDownloadButton } from "./dialogs.js";
import { createCard, createElement, createHeading, createLinkButton, setChildren } from "./dom.js";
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
} from "./job-summary.js";
import { buildHref, renderRoute } from "./router.js";
import { Uploads } from "./uploads.js";

export async function renderJobView({ jobId, signal, runInBackground }) {
  const job = await readResource(`jobs/${jobId}`, signal);
  const uploads = await Uploads.load(signal); // after the job, so that it includes the model that the job produced
  const subtitle = [
    renderOutcome(job),
    createElement("time", { datetime: job.created_at }, formatDateTime(job.created_at)),
    createElement("small", {}, job.id),
  ];
  const heading = createHeading(renderTitle(job, uploads), subtitle);
  if (isUnfinished(job)) {
    const progress = createElement("div", {}, renderProgress(job));
    runInBackground(async () => {
      await waitForJob(job, signal, (latest) => {
        heading.querySelector(".status").replaceWith(renderOutcome(latest));
        setChildren(progress, renderProgress(latest));
      });
      await renderRoute();
    });
    const note = createElement("p", { class: "muted" }, "The job continues if you leave this page.");
    return [heading, createCard(null, progress, renderSettings(job), note, createRemovalButton(job, renderRoute))];
  }
  const actions = createElement("div", { class: "actions toolbar" }, listActions(job, uploads, signal));
  if (job.status === "succeeded") return [heading, actions, await renderReport(job, signal, { hideTitle: true })];
  const message = job.error
    ? createElement("p", { role: "alert" }, formatJobError(job))
    : createElement("p", {}, "The job was cancelled, so it has no report.");
  return [heading, actions, createCard(null, message, renderSettings(job))];
}

export async function renderReportView({ jobId, signal }) {
  const job = await readResource(`jobs/${jobId}`, signal);
  const heading = createHeading(
    `${KIND_LABELS[job.kind]} report`,
    null,
    createLinkButton("Go to the job", `#/jobs/${job.id}`),
  );
  return [heading, await renderReport(job, signal)];
}

function listActions(job, uploads, signal) {
  const createJobLink = (label, kind, query, className = "") =>
    createLinkButton(label, buildHref(`/new/${kind}`, query), `requires-write ${className}`);
  const hasReport = job.status === "succeeded";
  const isAudit = hasReport && job.kind === "audit";
  const hasOutputModel = uploads.has(job.model);
  return [
    hasOutputModel && createJobLink("Audit the new model", "audit", { from: job.id, model: job.model }, "primary"),
    isAudit && uploads.has(job.inputs.model) && createJobLink("Harden this model", "harden", { from: job.id }),
    isAudit && createJobLink("Use as baseline", "audit", { from: job.id, baseline: job.id }),
    job.kind !== "attack" && createJobLink("Edit and run again", job.kind, { from: job.id }),
    hasReport && createDownloadButton(`jobs/${job.id}`, signal),
    hasReport &&
      createElement(
        "a",
        { class: "button", href: `#/jobs/${job.id}/report`, target: "_blank", rel: "opener" },
        "Open in a new tab",
      ),
    createRemovalButton(job, () => location.replace("#/jobs")),
  ];
}

// `hideTitle` is for a view whose heading already states the report's title.
async function renderReport(job, signal, { hideTitle = false } = {}) {
  const route = `jobs/${job.id}/report`;
  if (job.kind === "attack") {
    const report = await readResource(route, signal);
    if (!report.results) return renderAttackResult(report, new Map());
    return createCard(
      null,
      createElement("p", {}, `Download report.json for the results of the ${report.results.length} histories.`),
    );
  }
  const files = await readResource(`jobs/${job.id}/files`, signal);
  if (!files.some(({ name }) => name === "report.html"))
    return renderTrainingReport(job, await readResource(route, signal));
  return createReportFrame(await readResource(`${route}?format=html`, signal, { asBlob: true }), signal, hideTitle);
}

// For /train, and for /harden in earlier releases, which wrote no HTML.
function renderTrainingReport(job, { training, notes }) {
  const metrics = [...listMetrics(job), ["Best epoch", `${training.best_epoch} of ${training.epochs.length}`]];
  const tiles = metrics.map(([label, text]) => createElement("div", {}, createElement("b", {}, text), label));
  const paragraphs = notes.map((note) => createElement("p", { class: "muted" }, note));
  return createCard("Result", createElement("div", { class: "tiles" }, tiles), renderSettings(job), paragraphs);
}

// The sandbox forbids scripts. The frame shares this origin only so that this script can measure and style it.
function createReportFrame(blob, signal, hideTitle) {
  const src = URL.createObjectURL(blob);
  const frame = createElement("iframe", { src, title: "Report", sandbox: "allow-same-origin" });
  const observer = new ResizeObserver(([{ target }]) => {
    requestAnimationFrame(() => (frame.style.height = `${Math.ceil(target.getBoundingClientRect().height)}px`));
  });
  frame.addEventListener("load", () => {
    const { body } = frame.contentDocument;
    for (const element of body.querySelectorAll("header :is(.brand, h1)")) element.hidden = hideTitle;
    observer.observe(body);
  });
  signal.addEventListener("abort", () => {
    observer.disconnect();
    URL.revokeObjectURL(src);
  });
  return frame;
}
