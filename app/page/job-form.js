// The form that starts a job of any kind. Its fields come from the schema of the kind's route.

import { listAllRecords, readResource, sendRequest } from "./api.js";
import { createAttackerChoice } from "./attackers.js";
import { createCard, createDisclosure, createElement, createHeading } from "./dom.js";
import { createFieldGrid, createSchemaFields, createSelectField, getValues, omitKeys } from "./fields.js";
import { formatDateTime } from "./format.js";
import { bindDraft, createForm, showFormError } from "./forms.js";
import { getOutcomeLabel } from "./job-summary.js";
import { navigateTo } from "./router.js";
import { getProperties, loadBodyFields } from "./schema.js";
import { Uploads } from "./uploads.js";

const INPUT_NAMES = ["model", "dataset", "baseline"];
const THREAT_NAMES = ["budget", "min_similarity", "edits"];
const UNLISTED_NAMES = [...INPUT_NAMES, "similarity_from", "policy", "require_gate", "require_pass"];
const EXTRACTION_LIMIT = "max_extraction_agreement";
const MAIN_LIMITS = [
  "max_ndcg_drop",
  "max_target_exposure_gain",
  "min_certified_ndcg",
  "min_clean_ndcg",
  "max_promotable_share",
  "max_regression",
  EXTRACTION_LIMIT,
];
const FORMS = {
  audit: {
    title: "Audit a model",
    description: "Attack a sample of users, and measure how far their recommendations move.",
    submitLabel: "Start audit",
    hasAttacker: true,
    sections: { "Sample and guard": ["users", "targets", "guard_depth"] },
  },
  harden: {
    title: "Harden a model",
    description: "Fine-tune a copy against an attacker, and compare it with the original.",
    submitLabel: "Start hardening",
    hasAttacker: true,
    sections: { Defense: ["defense", "guard_depth", "max_accuracy_loss", "epochs", "time_limit", "users"] },
  },
  train: {
    title: "Train a model",
    description: "Train a sequential recommender on a log.",
    submitLabel: "Start training",
    sections: { Training: ["arch", "defense", "epochs", "time_limit"] },
  },
  extract: {
    title: "Test extraction",
    description: "Measure how well an attacker can extract the model from its recommendations alone.",
    submitLabel: "Start extraction",
    sections: { Queries: ["queries", "list_length", "generator", "guard_depth"] },
  },
  "debug-data": {
    title: "Debug a log",
    description: "Find the rows and accounts that harm a model.",
    submitLabel: "Start debugging",
    sections: { Search: ["mode", "objective", "edits"] },
  },
};

// `query` may hold input ids, and `from`: the job whose settings fill the form.
export async function renderJobForm({ kind, query, signal }) {
  const { title, description, submitLabel, hasAttacker, sections } = FORMS[kind];
  const [schemas, uploads, source] = await Promise.all([
    loadBodyFields(kind, signal),
    Uploads.load(signal),
    loadSourceJob(query.from, signal),
  ]);
  const heading = createHeading(title, description);
  const uploadKinds = ["dataset", "model"].filter((name) => name in schemas);
  const uploadPrompt = uploads.renderMissingKinds(uploadKinds);
  if (uploadPrompt) return [heading, uploadPrompt];

  const inputs = Object.fromEntries(uploadKinds.map((name) => [name, uploads.createSelectField(name, name)]));
  if (schemas.baseline) inputs.baseline = await createBaselineField(uploads, signal);
  if (schemas.similarity_from) {
    inputs.similarity_from = uploads.createSelectField("similarity_from", "model", {
      emptyText: "the tested model",
      hint: "The model whose item similarities apply.",
    });
  }
  const settings = createSchemaFields(omitKeys(schemas, UNLISTED_NAMES));
  const limits = schemas.policy ? createSchemaFields(selectLimits(kind, schemas.policy), "limits.") : {};
  const attackerChoice = hasAttacker && createAttackerChoice(settings);
  const otherFields = omitKeys({ ...settings, ...inputs }, [
    ...INPUT_NAMES,
    ...(hasAttacker ? [...THREAT_NAMES, "universal"] : []),
    ...Object.values(sections).flat(),
  ]);

  const startJob = async (headers) => {
    const limitValues = getValues(limits);
    // Limits are valid under their policy's settings, so the settings go into the policy.
    const spec =
      Object.keys(limitValues).length > 0
        ? { policy: { ...getValues(settings), limits: limitValues } }
        : getValues(settings);
    const job = await sendRequest(kind, { method: "POST", body: { ...getValues(inputs), ...spec }, headers });
    if (!signal.aborted) navigateTo(`/jobs/${job.id}`);
  };
  const cards = [
    createCard("Inputs", createFieldGrid(inputs, INPUT_NAMES)),
    hasAttacker && createCard("Attacker", attackerChoice.element, createFieldGrid(settings, THREAT_NAMES)),
    Object.entries(sections).map(([sectionTitle, names]) => createCard(sectionTitle, createFieldGrid(settings, names))),
    schemas.policy && renderLimits(limits),
    createCard(null, createDisclosure("More settings", createFieldGrid(otherFields))),
  ];
  const form = createForm(cards, submitLabel, startJob, { busyLabel: "Starting…" });
  const queryInputs = Object.entries(query).filter(([name]) => INPUT_NAMES.includes(name));
  bindDraft(form, { ...inputs, ...settings, ...limits }, { ...source?.values, ...Object.fromEntries(queryInputs) });
  if (hasAttacker) attackerChoice.refresh();
  if (source?.job.error && source.job.kind === kind)
    showFormError(form, { message: source.job.error, fields: source.job.error_fields });
  return [heading, form];
}

async function loadSourceJob(jobId, signal) {
  if (!jobId) return null;
  const route = `jobs/${encodeURIComponent(jobId)}`;
  const [job, spec] = await Promise.all([readResource(route, signal), readResource(`${route}/spec`, signal)]);
  return {
    job,
    values: { ...spec.policy, ...spec.policy?.limits, ...spec, ...job.inputs, baseline: job.settings.baseline },
  };
}

async function createBaselineField(uploads, signal) {
  const audits = await listAllRecords("jobs", { kind: "audit", status: "succeeded" }, signal);
  const describeAudit = (job) =>
    `${uploads.getName(job.inputs.model)} (${formatDateTime(job.created_at)}): ${getOutcomeLabel(job)}`;
  const hint = "An earlier audit with the same settings. A large regression from it fails this audit.";
  return createSelectField("baseline", [["", "none"], ...audits.map((job) => [job.id, describeAudit(job)])], { hint });
}

function selectLimits(kind, policySchema) {
  const limits = getProperties(getProperties(policySchema).limits);
  if (kind !== "extract") return omitKeys(limits, [EXTRACTION_LIMIT]);
  const schema = limits[EXTRACTION_LIMIT];
  const description = schema.description.replace(/^for `.*` only: /, ""); // the prefix names the CLI command
  return { [EXTRACTION_LIMIT]: { ...schema, description } };
}

function renderLimits(limits) {
  const otherLimits = omitKeys(limits, MAIN_LIMITS);
  return createCard(
    "Limits",
    createElement(
      "p",
      { class: "muted" },
      "The job passes only if it meets every limit that you set. With no limit and no baseline, it is not gated.",
    ),
    createFieldGrid(limits, MAIN_LIMITS),
    Object.keys(otherLimits).length > 0 && createDisclosure("More limits", createFieldGrid(otherLimits)),
  );
}
