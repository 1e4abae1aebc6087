// The tenants with the most work, and why each is held back.

import { pauseButton } from "./actions.js";
import { blank, h, pager, table } from "./dom.js";
import { count, duration, plural, tenantName, visible } from "./format.js";

/** @import { Queue, TenantStatus } from "./types" */

const COLUMNS = ["Tenant", "#Waiting", "#Running", "#Parked", "#Oldest", "Held back", ""];

/** @type {Record<NonNullable<TenantStatus["held_back"]>, [string, string]>} */
const REASONS = {
  paused: ["Paused", "info"],
  failing: ["Failing", "warning"],
  busy: ["Busy", "warning"],
  slow_calls: ["Slow calls", "plain"],
  concurrency: ["At its concurrency", "plain"],
  rate_limit: ["At its rate limit", "plain"],
};

/** @param {Queue} queue */
export function tenants({ name, tenants, tenant_count }) {
  const card = (/** @type {Element[]} */ ...body) => [
    h("section.card.flush", { "data-key": "tenants" }, body),
  ];
  if (tenant_count === null) return card(blank("Unknown", "Redis does not answer."));
  if (tenants.length === 0) {
    return card(blank("No tenant has work", "A tenant shows here while it has messages."));
  }
  const rows = tenants.map((tenant) => row(name, tenant));
  const all = plural(tenant_count, "tenant");
  const range =
    tenant_count > rows.length ? `The ${rows.length} with the most work, of ${all}` : all;
  return card(table(COLUMNS, rows, "tenants"), pager(range, []));
}

/**
 * @param {string} queue
 * @param {TenantStatus} tenant
 */
function row(queue, { name, waiting, running, parked, oldest_wait_seconds, held_back, error }) {
  const [reason, tone] = held_back ? REASONS[held_back] : [];
  const cells = [
    h("code", {}, tenantName(name)),
    ...[waiting, running, parked].map((figure) =>
      h(figure ? "span" : "span.faint", {}, count(figure)),
    ),
    h(oldest_wait_seconds ? "span" : "span.faint", {}, duration(oldest_wait_seconds)),
    [reason && h(`span.badge.${tone}`, {}, reason), error && h("p.cause", {}, visible(error))],
    pauseButton(queue, held_back === "paused", { tenant: name }),
  ];
  return { key: name, cells };
}
