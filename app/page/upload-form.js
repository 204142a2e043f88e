// The form that uploads a model or a log.

import { sendRequest } from "./api.js";
import { createCard, createDisclosure, createElement, createHeading } from "./dom.js";
import { createField, createFieldGrid, createFileField, createSchemaFields, getValues } from "./fields.js";
import { formatSentence } from "./format.js";
import { createForm } from "./forms.js";
import { navigateTo } from "./router.js";
import { getProperties, loadBodyFields } from "./schema.js";
import { UPLOAD_NOUNS, Uploads } from "./uploads.js";

// A Trainer's directory also holds optimizer states and earlier checkpoints.
const HUGGING_FACE_PATTERN =
  /^[^/]+\/((adapter_)?config\.json|[^/]+\.index\.json|model[^/]*\.safetensors|pytorch_model[^/]*\.bin)$/;
const FORMS = {
  model: {
    description: "The file's format and architecture are detected. No code in it is run.",
    mainField: "checkpoint",
    fileHint: "A state dict, or a safetensors, ONNX or library checkpoint.",
    directoryLabel: "Or a Hugging Face directory",
    jsonField: "settings",
    jsonTitle: "Settings that the checkpoint lacks",
    listDirectoryEntries: listHuggingFaceEntries,
  },
  dataset: {
    description: "The file's format and columns are detected.",
    mainField: "data",
    fileHint: "A row for each interaction: CSV, Parquet, JSON Lines or Excel.",
    directoryLabel: "Or a directory of Parquet files",
    jsonField: "options",
    jsonTitle: "How to read the file",
    listDirectoryEntries: (files) => files.filter(({ name }) => !name.endsWith(".crc")).map((file) => ["parts", file]),
  },
};

// Returns [field, file] pairs. Any one file can be the checkpoint; the largest gives the model its name.
function listHuggingFaceEntries(files) {
  const modelFiles = files.filter((file) => HUGGING_FACE_PATTERN.test(file.webkitRelativePath));
  return modelFiles
    .sort((first, second) => second.size - first.size)
    .map((file, index) => [index === 0 ? "checkpoint" : "extra", file]);
}

export async function renderUploadForm({ kind, signal }) {
  const { description, mainField, fileHint, directoryLabel, listDirectoryEntries, jsonField, jsonTitle } = FORMS[kind];
  const [schemas, uploads] = await Promise.all([
    loadBodyFields(`${kind}s`, signal, "multipart/form-data"),
    Uploads.load(signal),
  ]);
  const fileFields = {};
  for (const [name, schema] of Object.entries(schemas)) {
    if ((schema.items ?? schema).format !== "binary" || name === "parts") continue;
    const hint = name === mainField ? fileHint : formatSentence(`Optional: ${schema.description}`);
    fileFields[name] = createFileField(name, { multiple: schema.type === "array" }, { hint });
  }
  const directoryField = createFileField("parts", { webkitdirectory: true }, { label: directoryLabel });
  const textFields = {
    label: createField("label", createElement("input"), {
      label: "Name",
      hint: "Optional: by default, the file's name.",
    }),
  };
  if (kind === "model") {
    const hint = "Settings and ids that the checkpoint lacks are inferred from this log.";
    textFields.dataset = uploads.createSelectField("dataset", "dataset", { emptyText: "none", hint });
    textFields.dataset.setValue(uploads.records.dataset[0]?.id);
  }
  const jsonFields = createSchemaFields(getProperties(schemas[jsonField].contentSchema), `${jsonField}.`);

  const buildBody = () => {
    const body = new FormData();
    for (const [name, text] of Object.entries(getValues(textFields))) body.set(name, text);
    body.set(jsonField, JSON.stringify(getValues(jsonFields)));
    for (const [name, files] of Object.entries(getValues(fileFields))) files.forEach((file) => body.append(name, file));
    for (const [name, file] of listDirectoryEntries(directoryField.getValue()))
      body.append(name, file, file.webkitRelativePath);
    return body;
  };
  const upload = async (headers) => {
    await sendRequest(`${kind}s`, { method: "POST", body: buildBody(), headers });
    if (!signal.aborted) navigateTo(`/${kind}s`);
  };
  // The file and the directory are alternatives.
  fileFields[mainField].control.addEventListener("change", () => directoryField.setValue(undefined));
  directoryField.control.addEventListener("change", () => fileFields[mainField].setValue(undefined));

  const grid = createFieldGrid({ [mainField]: null, directory: directoryField, ...fileFields, ...textFields });
  const card = createCard(null, grid, createDisclosure(jsonTitle, createFieldGrid(jsonFields)));
  const form = createForm([card], "Upload", upload, { busyLabel: "Uploading and reading…" });
  return [createHeading(`Upload a ${UPLOAD_NOUNS[kind]}`, description), form];
}
