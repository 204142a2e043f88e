// The form that attacks one history.

import { ApiError, readResource, sendRequest, waitForJob } from "./api.js";
import { listResultItems, renderAttackResult } from "./attack-result.js";
import { createAttackerChoice } from "./attackers.js";
import { createCard, createDisclosure, createElement, createHeading, setChildren } from "./dom.js";
import { createFieldGrid, createSchemaFields, getValues, omitKeys } from "./fields.js";
import { bindDraft, createForm } from "./forms.js";
import { createHistoryEditor, HISTORY_NAMES } from "./history-editor.js";
import { loadTitles } from "./items.js";
import { renderProgress } from "./job-summary.js";
import { loadBodyFields } from "./schema.js";
import { Uploads } from "./uploads.js";

const INPUT_NAMES = ["model", "dataset"];
const THREAT_NAMES = ["budget", "min_similarity", "edits", "guard_depth"];

export async function renderAttackView({ signal }) {
  const [schemas, uploads] = await Promise.all([loadBodyFields("attack", signal), Uploads.load(signal)]);
  const { timestamps, query_timestamp } = await loadBodyFields("recommend", signal); // these describe one history
  const heading = createHeading(
    "Try a history",
    "Find the worst edits to one history, and see the recommendations before and after.",
  );
  const uploadPrompt = uploads.renderMissingKinds(["model"]);
  if (uploadPrompt) return [heading, uploadPrompt];

  const fields = {
    ...createSchemaFields({ ...omitKeys(schemas, ["sequences", "wait"]), timestamps, query_timestamp }),
    model: uploads.createSelectField("model", "model"),
    dataset: uploads.createSelectField("dataset", "dataset", {
      emptyText: "none",
      hint: "For titles, and users' histories.",
    }),
    similarity_from: uploads.createSelectField("similarity_from", "model", { emptyText: "the tested model" }),
  };
  const editor = createHistoryEditor(fields, signal);
  const attackerChoice = createAttackerChoice(fields);
  const output = createElement("div", { id: "attack-result", tabindex: -1 });

  const runAttack = async () => {
    setChildren(output);
    const { dataset, ...body } = getValues(fields);
    if (!body.sequence) throw new ApiError("sequence: add at least one item", { fields: [{ field: "sequence" }] });
    let result = await sendRequest("attack", { method: "POST", body, signal });
    if (result.status) result = await waitForResult(result, output, signal);
    setChildren(output, renderAttackResult(result, await loadTitles(dataset, listResultItems(result), signal)));
    output.focus({ preventScroll: true });
    output.scrollIntoView();
  };
  const cards = [
    createCard("Inputs", createFieldGrid(fields, INPUT_NAMES)),
    createCard("History and goal", editor.element),
    createCard("Attacker and guard", attackerChoice.element, createFieldGrid(fields, THREAT_NAMES)),
    createCard(
      null,
      createDisclosure(
        "More settings",
        createFieldGrid(omitKeys(fields, [...INPUT_NAMES, ...HISTORY_NAMES, ...THREAT_NAMES])),
      ),
    ),
  ];
  const form = createForm(cards, "Attack", runAttack, { busyLabel: "Searching for the worst edits…" });
  bindDraft(form, fields, { dataset: uploads.records.dataset[0]?.id });
  form.addEventListener("change", editor.refresh);
  attackerChoice.refresh();
  editor.refresh();
  return [heading, form, output];
}

// A slow attack continues as a job. If the job fails, the request for its report returns the cause.
async function waitForResult(job, output, signal) {
  await waitForJob(job, signal, (latest) => setChildren(output, createCard(null, renderProgress(latest))));
  setChildren(output);
  return readResource(`jobs/${job.id}/report`, signal);
}
