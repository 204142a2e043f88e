// Stores the API key in sessionStorage, so that it survives a reload and ends with the tab. Open tabs share it.

const STORAGE_KEY = "seqaudit-api-key";
const channel = new BroadcastChannel(STORAGE_KEY);

channel.addEventListener("message", ({ data }) => {
  if (data.type === "request" && getApiKey()) channel.postMessage({ type: "reply", key: getApiKey() });
  if (data.type === "reply" && !getApiKey()) {
    setApiKey(data.key);
    location.reload();
  }
  if (data.type === "sign-out") discardApiKey();
});

export function getApiKey() {
  return sessionStorage.getItem(STORAGE_KEY);
}

export function setApiKey(key) {
  sessionStorage.setItem(STORAGE_KEY, key);
}

// Reloads the page, so that nothing that was read with the key stays on it.
export function discardApiKey() {
  sessionStorage.removeItem(STORAGE_KEY);
  location.reload();
}

export function signOut() {
  channel.postMessage({ type: "sign-out" });
  discardApiKey();
}

// If another tab is signed in, this one reloads with its key.
export function requestKeyFromOtherTabs() {
  channel.postMessage({ type: "request" });
}
