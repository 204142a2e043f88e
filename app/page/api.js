// Requests to the service. Reads are retried until they succeed or their view is closed.

import { discardApiKey, getApiKey } from "./session.js";

const POLL_INTERVAL_MS = 700;
const RETRY_INTERVAL_MS = 1000;
const MAX_PAGE_SIZE = 1000;
const TRANSIENT_STATUSES = new Set([0, 429, 502, 503, 504]);
const connectionBanner = document.querySelector("#connection");

// `status` is 0 if no response arrived. `fields` lists the request fields that the message names.
export class ApiError extends Error {
  constructor(message, { status = 0, fields = [] } = {}) {
    super(message);
    Object.assign(this, { status, fields });
  }
}

export function sleep(milliseconds, signal) {
  return new Promise((resolve, reject) => {
    setTimeout(() => (signal?.aborted ? reject(signal.reason) : resolve()), milliseconds);
  });
}

// Skips empty values, and repeats the key for each element of an array.
export function buildUrl(path, parameters = {}) {
  const entries = Object.entries(parameters).flatMap(([name, value]) =>
    [value].flat().map((element) => [name, element]),
  );
  const query = new URLSearchParams(entries.filter(([, value]) => value != null && value !== "")).toString();
  return query ? `${path}?${query}` : path;
}

// Returns the response's JSON, or with `asBlob` its content. `body` is FormData or a JSON value.
export async function sendRequest(path, { method = "GET", body, headers, signal, apiKey, asBlob = false } = {}) {
  let response;
  try {
    response = await fetch(path, {
      method,
      signal,
      headers: { Authorization: `Bearer ${apiKey ?? getApiKey()}`, ...headers },
      body: body instanceof FormData ? body : JSON.stringify(body),
    });
    if (response.status === 204) return null;
    if (response.ok) return await (asBlob ? response.blob() : response.json());
  } catch {
    signal?.throwIfAborted();
    throw new ApiError("The server cannot be reached. Check the connection, and try again.");
  }
  if (response.status === 401 && !apiKey) discardApiKey();
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(problem.detail ?? `The server returned status ${response.status}.`, {
    ...problem,
    status: response.status,
  });
}

export async function readResource(path, signal, options = {}) {
  try {
    while (true) {
      try {
        return await sendRequest(path, { signal, ...options });
      } catch (error) {
        if (!TRANSIENT_STATUSES.has(error.status)) throw error;
        connectionBanner.textContent = `${error.status ? `The server is unavailable: ${error.message}` : "The server cannot be reached"}. Retrying…`;
        connectionBanner.hidden = false;
        await sleep(RETRY_INTERVAL_MS, signal);
      }
    }
  } finally {
    connectionBanner.hidden = true;
  }
}

export async function listAllRecords(path, parameters, signal) {
  const records = [];
  while (true) {
    const page = await readResource(
      buildUrl(path, { ...parameters, limit: MAX_PAGE_SIZE, offset: records.length }),
      signal,
    );
    records.push(...page.items);
    if (page.items.length < MAX_PAGE_SIZE) return records;
  }
}

export function isUnfinished(job) {
  return job.finished_at === null;
}

// Polls, because one event stream per job would exhaust the browser's per-host connection limit.
export function waitForNextPoll(signal) {
  return sleep(POLL_INTERVAL_MS, signal);
}

export async function waitForJob(job, signal, onChange) {
  while (isUnfinished(job)) {
    onChange(job);
    await waitForNextPoll(signal);
    job = await readResource(`jobs/${job.id}`, signal);
  }
  return job;
}
