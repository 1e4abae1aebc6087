// What an operator can do. Each action says what it will do, and waits for a yes.

import { ask, outdate, why } from "./api.js";
import { h, icon } from "./dom.js";
import { plural, sentence, tenantName } from "./format.js";

/** @import { RedriveResult, Result } from "./types" */

const TOAST_MS = 6000;
let toastTimer = 0;

/**
 * @param {string} queue
 * @param {boolean} isPaused
 * @param {{ topic?: string | undefined, partition?: number | undefined, tenant?: string | undefined }} part of the queue
 */
export function pauseButton(queue, isPaused, { topic, partition, tenant } = {}) {
  const [verb, effect] = isPaused
    ? ["Resume", "Workers start taking its messages again."]
    : ["Pause", "Running calls finish, and no new ones start on any worker until you resume."];
  const place = [topic, partition].filter((part) => part !== undefined).join("/");
  const onclick = () =>
    confirm({
      verb,
      title: tenant === undefined ? `${verb} ${queue}?` : `${verb} this tenant of ${queue}?`,
      subject: tenant === undefined ? place : tenantName(tenant),
      effect,
      path: `queues/${queue}/${verb.toLowerCase()}`,
      body: { topic, partition, tenant },
    });
  return h("button", { type: "button", onclick }, icon(isPaused ? "play" : "pause"), verb);
}

/**
 * @param {string} queue
 * @param {string} address
 */
export function retryButton(queue, address) {
  const onclick = () =>
    confirm({
      verb: "Retry now",
      title: "Retry this message now?",
      subject: address,
      effect: "The handler is called with it again, without waiting for its delay or backoff.",
      path: `queues/${queue}/messages/${address}/retry`,
    });
  return h("button", { type: "button", onclick }, "Retry");
}

/**
 * @param {string} queue
 * @param {string} address
 */
export function giveUpButton(queue, address) {
  const onclick = () =>
    confirm({
      verb: "Give up",
      title: "Give up on this message?",
      subject: address,
      effect:
        "It becomes a dead letter, which you can redrive later. Whatever waits behind it goes on without it.",
      path: `queues/${queue}/messages/${address}/dead-letter`,
      isGrave: true,
    });
  return h("button", { type: "button", onclick }, "Give up");
}

/**
 * @param {string} queue
 * @param {string} label
 * @param {object} filter as the API takes it
 */
export function redriveButton(queue, label, filter) {
  const path = `queues/${queue}/dead/redrive`;
  const count = async () => {
    /** @type {RedriveResult} */
    const { redriven, superseded } = await ask(path, { ...filter, dry_run: true });
    const left = plural(superseded.length, "superseded letter");
    if (redriven === 0 && superseded.length > 0) {
      throw new Error(`only ${left} would run and undo later messages; redrive those one by one`);
    }
    if (redriven === 0) throw new Error("there is nothing to redrive: all were redriven already");
    const without = superseded.length > 0 ? `, and leave out ${left}` : "";
    return `Redrive ${plural(redriven, "dead letter")}${without}?`;
  };
  const effect = "They go back into this queue with fresh attempts. No other consumer sees them.";
  const onclick = () =>
    confirm({
      verb: "Redrive",
      title: "Counting dead letters…",
      effect,
      path,
      body: filter,
      count,
    });
  return h("button", { type: "button", onclick }, label);
}

/**
 * @param {object} action
 * @param {string} action.verb
 * @param {string} action.title
 * @param {string} action.effect
 * @param {string} action.path
 * @param {string} [action.subject]
 * @param {object} [action.body]
 * @param {boolean} [action.isGrave]
 * @param {() => Promise<string>} [action.count] gives the final title; no yes is taken before it
 */
function confirm({ verb, title, effect, path, subject, body = {}, isGrave, count }) {
  const dialog = document.createElement("dialog");
  const heading = h("h2", { id: "question" }, title);
  const failure = h("p.failure", { role: "alert" });
  /** @param {() => Promise<void>} work */
  const busy = async (work) => {
    yes.toggleAttribute("disabled", true);
    failure.textContent = "";
    await work().catch((error) => {
      failure.textContent = sentence(why(error));
    });
  };
  const act = () =>
    busy(async () => {
      try {
        /** @type {Result} */
        const { result } = await ask(path, body);
        dialog.close();
        toast(result);
      } catch (error) {
        if (!dialog.open) toast(why(error));
        throw error;
      } finally {
        yes.removeAttribute("disabled");
        outdate();
      }
    });
  const yes = h(`button.${isGrave ? "grave" : "primary"}`, { type: "button", onclick: act }, verb);
  const no = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  dialog.setAttribute("aria-labelledby", "question");
  dialog.append(heading, ...(subject ? [h("code.subject", {}, subject)] : []));
  dialog.append(h("p", {}, effect), failure, h("div.buttons", {}, no, yes));
  dialog.onclose = () => dialog.remove();
  document.body.append(dialog);
  dialog.showModal();
  if (!count) return;
  busy(async () => {
    heading.textContent = await count();
    yes.removeAttribute("disabled");
  });
}

/** @param {string} text */
function toast(text) {
  const box = document.getElementById("toast");
  box?.replaceChildren(h("p", {}, text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => box?.replaceChildren(), TOAST_MS);
}
