// Asking the console, and remembering its answers between refreshes.

const TOKEN = "offramp-token";
/** Longer than a survey takes when both Kafka and Redis are silent. */
const PATIENCE_MS = 30_000;

export class Refusal extends Error {
  /**
   * @param {number} status
   * @param {string} why
   */
  constructor(status, why) {
    super(why);
    this.status = status;
  }
}

/** @param {string | null} token */
export function rememberToken(token) {
  if (token === null) localStorage.removeItem(TOKEN);
  else localStorage.setItem(TOKEN, token);
}

export function hasToken() {
  return localStorage.getItem(TOKEN) !== null;
}

/**
 * A GET or, with a body, a POST. Paths are relative, so a proxy may serve the page under a prefix.
 * @template T
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<T>}
 */
export async function ask(path, body) {
  const token = localStorage.getItem(TOKEN);
  const headers = new Headers(token ? { Authorization: `Bearer ${token}` } : {});
  if (body) headers.set("Content-Type", "application/json");
  const request = body
    ? { method: "POST", body: JSON.stringify(body) }
    : { signal: AbortSignal.timeout(PATIENCE_MS) };
  const response = await fetch(`api/${path}`, { headers, ...request }).catch(() => {
    throw new Refusal(0, "the console does not answer; check that it is running");
  });
  const answer = await response.json().catch(() => null);
  if (response.ok && answer) return answer;
  throw new Refusal(response.status, answer?.error ?? `the console answered ${response.status}`);
}

/** @param {unknown} error */
export function why(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @typedef {{ data?: unknown, error?: string, due: number, used: boolean }} Entry */

/** @type {Map<string, Entry>} */
const answers = new Map();

/**
 * The last answer for a path. If that is too old, it asks again and then has the page redrawn.
 * @template T
 * @param {string} path
 * @param {number} freshForMs
 * @returns {{ data?: T, error?: string }}
 */
export function resource(path, freshForMs) {
  const entry = answers.get(path) ?? { due: 0, used: true };
  answers.set(path, entry);
  entry.used = true;
  if (entry.due <= performance.now()) {
    const began = performance.now();
    entry.due = Number.POSITIVE_INFINITY;
    ask(path)
      .then(
        (data) => Object.assign(entry, { data, error: undefined }),
        (error) => Object.assign(entry, { data: undefined, error: why(error) }),
      )
      .then(() => {
        // What is costly to answer is asked for less often; a failure is tried again soon.
        const pause = Math.max(freshForMs, 3 * (performance.now() - began));
        if (entry.due > 0) entry.due = performance.now() + (entry.error ? 2000 : pause);
        redraw();
      });
  }
  return /** @type {{ data?: T, error?: string }} */ (entry);
}

/** Forgets the answers that the page has not used since the last sweep. */
export function sweep() {
  for (const [path, entry] of answers) {
    if (!entry.used) answers.delete(path);
    entry.used = false;
  }
}

/** After an action: everything on the page is asked for again. */
export function outdate() {
  for (const entry of answers.values()) entry.due = 0;
  dispatchEvent(new Event("outdated"));
}

export function redraw() {
  dispatchEvent(new Event("redraw"));
}
