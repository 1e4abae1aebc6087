// Where the viewer is. It is all in the address, so any view can be linked to or reloaded.

/** @typedef {{ queue: string, tab: string, query: URLSearchParams }} Route */

/** @returns {Route} */
export function route() {
  const [path = "", ...query] = location.hash.split("?");
  const [, queue = "", tab = ""] = path.split("/");
  return { queue, tab, query: new URLSearchParams(query.join("?")) };
}

/**
 * @param {string} queue
 * @param {string} tab
 * @param {Record<string, string | number>} query whose empty values are left out
 */
export function link(queue, tab = "", query = {}) {
  const pairs = Object.entries(query).filter(([, value]) => value);
  const search = new URLSearchParams(pairs.map(([name, value]) => [name, String(value)]));
  return `#/${queue}${tab && `/${tab}`}${pairs.length > 0 ? `?${search}` : ""}`;
}

/** @param {string} address from `link` */
export function go(address) {
  location.hash = address;
}
