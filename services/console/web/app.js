// The dashboard: asks for the status every second while the page is visible, and draws it.

import { ask, hasToken, Refusal, rememberToken, sweep, why } from "./api.js";
import { blank, field, h, icon, loading, morph } from "./dom.js";
import { duration, sentence } from "./format.js";
import { record } from "./history.js";
import { overview } from "./overview.js";
import { condition, findings } from "./problems.js";
import { queuePage } from "./queue.js";
import { link, route } from "./route.js";

/** @import { Queue, Status } from "./types" */

const INTERVAL_MS = 1000;
/** Figures older than this are not called live, even though no request has failed yet. */
const LATE_MS = 10_000;

const state = {
  /** @type {Queue[] | null} */
  queues: null,
  heardAt: 0,
  /** Why the last request failed. */
  failure: "",
  /** @type {"no" | "missing" | "wrong"} */
  needsToken: "no",
  isAsking: false,
};

async function refresh() {
  if (document.hidden || state.needsToken !== "no") return;
  if (state.isAsking) return draw();
  state.isAsking = true;
  try {
    /** @type {Status} */
    const { queues } = await ask("status?partitions=false");
    for (const queue of queues) record(queue);
    Object.assign(state, { queues, heardAt: Date.now(), failure: "" });
  } catch (error) {
    if (error instanceof Refusal && error.status === 401) {
      Object.assign(state, { queues: null, needsToken: hasToken() ? "wrong" : "missing" });
      rememberToken(null);
    } else state.failure = why(error);
  }
  state.isAsking = false;
  draw();
}

function draw() {
  const { queues, failure, needsToken } = state;
  const here = route();
  const silence = Date.now() - state.heardAt;
  const isStale = queues !== null && (failure !== "" || silence > LATE_MS);
  const banner = h(
    "p.banner",
    { "data-key": "banner" },
    icon("warning"),
    h(
      "span",
      { role: "alert" },
      h("b", {}, "Disconnected. "),
      `${sentence(failure || "no answer yet")}.`,
    ),
    h("span", {}, `These figures are ${duration(Math.floor(silence / 1000) || 1)} old.`),
  );
  const page = h(
    "div",
    { id: "app" },
    topBar(here.queue, isStale || failure !== ""),
    isStale && banner,
    h(`main.${isStale ? "stale" : ""}`, { "data-key": `${needsToken} ${here.queue}` }, content()),
  );
  const app = document.getElementById("app");
  if (app) morph(app, page);
  sweep();
  const urgent = findings(queues ?? []).filter(({ problem }) => problem.severity !== "info").length;
  document.title = `${urgent ? `(${urgent}) ` : ""}${here.queue && `${here.queue} · `}Offramp`;
  if (needsToken !== "no") document.getElementById("token")?.focus();
}

function content() {
  const { queues, failure, needsToken } = state;
  if (needsToken !== "no") return [signIn()];
  if (!queues)
    return [h("div.card", {}, failure ? blank("Disconnected", sentence(failure)) : loading())];
  const here = route();
  if (!here.queue) return overview(queues);
  const queue = queues.find(({ name }) => name === here.queue);
  if (queue) return queuePage(queue, here);
  return [blank(`No queue is named ${here.queue}`, h("a", { href: "#/" }, "See all queues"))];
}

/**
 * @param {string} current the queue on show
 * @param {boolean} isDisconnected
 */
function topBar(current, isDisconnected) {
  const queues = (state.queues ?? []).map((queue) => {
    const { tone, label } = condition(queue);
    const props = { href: link(queue.name), "aria-current": queue.name === current && "page" };
    return h("a", props, h(`span.dot.${tone}`, { role: "img", "aria-label": label }), queue.name);
  });
  const all = h("a", { href: "#/", "aria-current": !current && "page" }, "All queues");
  const [tone, label] = isDisconnected ? ["error", "Offline"] : ["ok", "Live"];
  return h(
    "header.top",
    {},
    h("a.brand", { href: "#/" }, h("img", { src: "icon.svg", alt: "" }), h("span", {}, "Offramp")),
    h("nav", { "aria-label": "Queues" }, state.queues && [all, ...queues]),
    state.queues && h("span.live", {}, h(`span.dot.${tone}`), label),
  );
}

function signIn() {
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    // No token has other characters, and a header could not carry them.
    rememberToken(field(event, "token").replace(/[^!-~]/g, "?"));
    state.needsToken = "no";
    draw();
    refresh();
  };
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", {}, "This console has a token"),
    h(
      "label",
      { for: "token" },
      "Enter the value of ",
      h("code", {}, "console.token"),
      ". This browser will remember it.",
    ),
    h("input", {
      id: "token",
      name: "token",
      type: "password",
      autocomplete: "current-password",
      required: true,
    }),
    h("p.failure", { role: "alert" }, state.needsToken === "wrong" && "That is not the token."),
    h("button.primary", { type: "submit" }, "Open the dashboard"),
  );
}

let shownQueue = route().queue;
addEventListener("hashchange", () => {
  draw();
  if (route().queue === shownQueue) return;
  // Another page: the keyboard and screen readers start again at its heading.
  shownQueue = route().queue;
  document.querySelector("h1")?.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("keydown", (event) => {
  const input = document.getElementById("look-up");
  if (event.key !== "/" || event.target instanceof HTMLInputElement || !input) return;
  event.preventDefault();
  input.focus();
});
addEventListener("redraw", () => document.hidden || draw());
addEventListener("outdated", refresh);
document.addEventListener("visibilitychange", refresh);
setInterval(refresh, INTERVAL_MS);
draw();
refresh();
