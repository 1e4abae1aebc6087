// The last minutes of each queue, as this page has seen them.

/** @import { Queue } from "./types" */
/** @typedef {{ at: number, queue: Queue }} Sample */

const KEPT_MS = 5 * 60_000;
/** Rates are averaged over this long, since the totals move in steps. */
const SMOOTHING_MS = 3000;
/** Samples further apart than this have a gap between them, as when the tab was hidden. */
export const GAP_MS = 12_000;

/** @type {Map<string, Sample[]>} */
const histories = new Map();

/** @param {Queue} queue */
export function record(queue) {
  const at = Date.parse(queue.time);
  const kept = history(queue.name).filter((old) => old.at < at && old.at >= at - KEPT_MS);
  histories.set(queue.name, [...kept, { at, queue: { ...queue, problems: [], services: [] } }]);
}

/** @param {string} name */
export function history(name) {
  return histories.get(name) ?? [];
}

/**
 * How fast a total grew, per second, at each sample.
 * @param {Sample[]} samples
 * @param {"arrived_total" | "done_total" | "failed_total"} total
 */
export function rates(samples, total) {
  let from = 0;
  return samples.map(({ at, queue }, index) => {
    while (from + 1 < index && at - (samples[from + 1]?.at ?? at) >= SMOOTHING_MS) from += 1;
    const earlier = samples[from];
    const [before, now] = [earlier?.queue[total] ?? null, queue[total]];
    if (!earlier || earlier.at === at || at - earlier.at > 2 * GAP_MS) return null;
    // A total that falls has started again with an empty Redis.
    if (before === null || now === null || now < before) return null;
    return ((now - before) * 1000) / (at - earlier.at);
  });
}
