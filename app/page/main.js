// Signs the user in, and starts the router.

import { ApiError, readResource, sendRequest } from "./api.js";
import { renderAttackView } from "./attack-view.js";
import { createCard, createElement, createHeading, setChildren } from "./dom.js";
import { createField } from "./fields.js";
import { createForm } from "./forms.js";
import { renderJobForm } from "./job-form.js";
import { renderJobList } from "./job-list.js";
import { renderJobView, renderReportView } from "./job-view.js";
import { startRouter } from "./router.js";
import { getApiKey, requestKeyFromOtherTabs, setApiKey, signOut } from "./session.js";
import { renderTrends } from "./trends.js";
import { renderUploadForm } from "./upload-form.js";
import { renderUploadList } from "./upload-list.js";

const READ_ROUTES = [
  [/^\/jobs$/, renderJobList],
  [/^\/jobs\/(?<jobId>[\w-]+)$/, renderJobView],
  [/^\/jobs\/(?<jobId>[\w-]+)\/report$/, renderReportView],
  [/^\/trends$/, renderTrends],
  [/^\/(?<kind>model|dataset)s$/, renderUploadList],
];
const WRITE_ROUTES = [
  [/^\/new\/(?<kind>audit|harden|train|extract|debug-data)$/, renderJobForm],
  [/^\/attack$/, renderAttackView],
  [/^\/(?<kind>model|dataset)s\/new$/, renderUploadForm],
];
const API_KEY_PATTERN = /^[!-~]+$/; // as on the server; fetch rejects most other characters in a header

function promptForKey() {
  const { promise, resolve } = Promise.withResolvers();
  const control = createElement("input", { type: "password", autocomplete: "current-password", required: true });
  const hint = "The server showed it on its first start. It is kept until you sign out or close the tab.";
  const form = createForm([createField("key", control, { hint }).element], "Sign in", async () => {
    const apiKey = control.value.trim();
    if (!API_KEY_PATTERN.test(apiKey))
      throw new ApiError("The key is not valid: a key has only ASCII letters, digits and punctuation.");
    const key = await sendRequest("key", { apiKey });
    setApiKey(apiKey);
    resolve(key);
  });
  const heading = createHeading("Sign in", "Find the small history edits that demote or promote your recommendations.");
  setChildren(
    document.querySelector("main"),
    createElement("div", { class: "sign-in" }, heading, createCard(null, form)),
  );
  control.focus();
  requestKeyFromOtherTabs();
  return promise;
}

function rejectReadOnlyKey() {
  throw new Error("This key is read-only.");
}

const { tenant, access } = await (getApiKey() ? readResource("key") : promptForKey());
const isReadOnly = access === "read";
document.body.classList.toggle("read-only", isReadOnly);
document.querySelector("#tenant").textContent = isReadOnly ? `${tenant}, read-only` : tenant;
Object.assign(document.querySelector("#sign-out"), { hidden: false, onclick: signOut });
document.querySelector("nav").hidden = false;
await startRouter([
  ...READ_ROUTES,
  ...WRITE_ROUTES.map(([pattern, view]) => [pattern, isReadOnly ? rejectReadOnlyKey : view]),
]);
