// Single messages: the parked ones, and one that was looked up.

import { giveUpButton, retryButton } from "./actions.js";
import { redraw, resource } from "./api.js";
import { blank, h, icon, loading, pager } from "./dom.js";
import { count, indent, sentence, size, visible } from "./format.js";
import { go, link } from "./route.js";

/** @import { Excerpt, Message, ParkedPage, Queue, Record as RecordContents } from "./types" */
/** @import { Child } from "./dom.js" */
/** @typedef {[string, Child]} Fact */

export const PAGE = 25;

/** @type {Record<Message["state"], [label: string, tone: string]>} */
const STATES = {
  held: ["Held", "error"],
  dying: ["Giving up", "error"],
  retrying: ["Retrying", "warning"],
  delayed: ["Delayed", "info"],
  paused: ["Paused", "info"],
  behind: ["Behind", "plain"],
  out: ["Under way", "ok"],
  absent: ["Not staged", "plain"],
};

/** The entry that is unfolded. */
let unfolded = "";

/**
 * @param {Queue} queue
 * @param {URLSearchParams} query
 */
export function parked({ name }, query) {
  const skip = Math.max(0, Number.parseInt(query.get("skip") ?? "", 10) || 0);
  /** @type {{ data?: ParkedPage, error?: string }} */
  const { data, error } = resource(`queues/${name}/parked?limit=${PAGE}&skip=${skip}`, 1900);
  const card = (/** @type {Child[]} */ ...body) => [
    h("section.card.flush", { "data-key": "parked" }, body),
  ];
  if (error) return card(blank("Unknown", sentence(error)));
  if (!data) return card(loading());
  if (data.total === 0) {
    return card(
      blank("Nothing is parked", "Messages that wait for a delay, a retry or you show here."),
    );
  }
  if (data.messages.length === 0) location.replace(link(name, "parked"));
  const end = skip + data.messages.length;
  const turn = (/** @type {number} */ skip) => () => go(link(name, "parked", { skip }));
  const entries = data.messages.map((message) =>
    entry(message.address, {
      address: message.address,
      badge: stateBadge(message),
      words: sentence(message.words),
      buttons: buttons(name, message),
      body: () => facts(message),
    }),
  );
  return card(
    h("ul.entries", {}, entries),
    pager(`${count(skip + 1)}–${count(end)} of ${count(data.total)}`, [
      ["Previous", skip > 0 ? turn(Math.max(0, skip - PAGE)) : undefined],
      ["Next", end < data.total ? turn(end) : undefined],
    ]),
  );
}

/**
 * @param {Queue} queue
 * @param {URLSearchParams} query
 */
export function lookedUp({ name }, query) {
  const address = (query.get("at") ?? "").replaceAll(/\s/g, "");
  const card = (/** @type {Child[]} */ ...body) => [
    h("section.card", { "data-key": "message" }, body),
  ];
  if (!/^(?!\.\.?\/)[\w.-]+\/\d+\/\d+$/.test(address)) {
    return card(
      blank("That is no message's address", "Write topic/partition/offset, such as emails/0/42."),
    );
  }
  /** @type {{ data?: Message, error?: string }} */
  const { data, error } = resource(`queues/${name}/messages/${address}`, 1900);
  if (!data) return card(error ? blank(`Cannot find ${address}`, sentence(error)) : loading());
  return card(
    h("div.found", {}, h("h2", {}, h("code", {}, address)), stateBadge(data), buttons(name, data)),
    h("p.whereabouts", {}, sentence(data.words)),
    data.state !== "absent" && facts(data),
  );
}

/**
 * A line of a list, which unfolds to show its record.
 * @param {string} key
 * @param {{ address: string, badge: Child, words: string, when?: Child, buttons: Child, body: () => Child }} parts
 */
export function entry(key, { address, badge, words, when, buttons, body }) {
  const isOpen = unfolded === key;
  const onclick = () => {
    unfolded = isOpen ? "" : key;
    redraw();
  };
  return h(
    "li.entry",
    { "data-key": key },
    h(
      "button.summary",
      { type: "button", onclick, "aria-expanded": String(isOpen) },
      icon("next"),
      h("code", {}, address),
      badge,
      h("span.gist", {}, words),
      when,
    ),
    buttons,
    isOpen && body(),
  );
}

/**
 * What is known of a message, beside its value.
 * @param {Fact[]} known
 * @param {RecordContents | null} record
 */
export function sheet(known, record) {
  /** @type {Fact[]} */
  const all = [...known];
  if (record) {
    const header = (/** @type {RecordContents["headers"][0]} */ { name, value }) =>
      h("div", {}, h("span.faint", {}, `${text(name)}: `), text(value));
    const { trace_id, trace_url, headers } = record;
    const props = { href: trace_url ?? "", target: "_blank", rel: "noreferrer" };
    all.push(
      ["Key", h("code", {}, text(record.key))],
      ["Headers", headers.length > 0 && h("code", {}, headers.map(header))],
      ["Trace", trace_url ? h("a.trace", props, "Open the trace", icon("out")) : trace_id],
    );
  }
  const rows = all.flatMap(([name, fact]) => (fact ? [h("dt", {}, name), h("dd", {}, fact)] : []));
  const value = record?.value;
  return h(
    "div.sheet",
    { "data-key": "sheet" },
    h("dl", {}, rows),
    record &&
      h(
        "figure",
        {},
        h("figcaption", {}, "Value", value && h("span", {}, size(value.bytes))),
        h(
          "pre",
          { tabindex: 0 },
          value ? text({ ...value, text: indent(value.text) }) : "null (a tombstone)",
        ),
      ),
  );
}

/** @param {string | null} time */
export function localTime(time) {
  return time && h("time", { datetime: time }, new Date(time).toLocaleString());
}

/** @param {Message} message */
function facts({ error, failed_at, attempts, priority, record }) {
  return sheet(
    [
      ["Error", error && h("code.error", {}, visible(error))],
      ["Failed", localTime(failed_at)],
      ["Attempts", count(attempts)],
      ["Priority", priority],
    ],
    record,
  );
}

/** @param {Excerpt | null} excerpt */
function text(excerpt) {
  if (!excerpt) return "null";
  const shown = excerpt.encoding === "base64" ? `(base64) ${excerpt.text}` : visible(excerpt.text);
  return excerpt.truncated ? `${shown}… (cut short; ${size(excerpt.bytes)} in all)` : shown;
}

/** @param {Message} message */
function stateBadge({ state }) {
  const [label, tone] = STATES[state];
  return h(`span.badge.${tone}`, {}, label);
}

/**
 * @param {string} queue
 * @param {Message} message
 */
function buttons(queue, { state, address }) {
  return h(
    "div.buttons",
    {},
    ["held", "retrying", "delayed"].includes(state) && retryButton(queue, address),
    !["absent", "dying"].includes(state) && giveUpButton(queue, address),
  );
}
