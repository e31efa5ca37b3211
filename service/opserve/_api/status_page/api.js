// Calls the server that served this page.

const KEY_ITEM = `opserve key ${document.baseURI}`;

export function rememberKey(key) {
  sessionStorage.setItem(KEY_ITEM, key.trim());
}

export function hasKey() {
  return sessionStorage.getItem(KEY_ITEM) !== null;
}

// An integer that a Number would round keeps its own digits.
function exactly(name, value, context) {
  const isLong = Number.isInteger(value) && !Number.isSafeInteger(value) && context?.source;
  return isLong ? context.source : value;
}

// Returns the reply's JSON and its headers. A refusal is thrown as an error with its `status`.
export async function call(path, options = {}) {
  const headers = { accept: "application/json" };
  if (hasKey()) headers.authorization = `Bearer ${sessionStorage.getItem(KEY_ITEM)}`;
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  const text = await response.text();
  const isJson = response.headers.get("content-type")?.startsWith("application/json");
  const body = isJson ? JSON.parse(text, options.method === "POST" ? exactly : undefined) : {};
  if (!response.ok || !isJson) {
    throw Object.assign(new Error(body.error ?? `HTTP ${response.status}`), { status: response.status });
  }
  return { body, headers: response.headers };
}
