// @ts-check
// Follows /v1/status, and keeps the page equal to it.

import { Unauthorized, call, messageOf, setToken } from "./api.js";
import { chart } from "./chart.js";
import { byId, html, isSelected, reconcile, setText } from "./dom.js";
import { duration } from "./format.js";
import { Table } from "./table.js";
import { month, usage } from "./usage.js";
import { figures, serving, tables } from "./views.js";

/** @typedef {import("./views.js").Status} Status */

const REFRESH_MS = 2000;

const search = /** @type {HTMLInputElement} */ (byId("search"));
const token = /** @type {HTMLInputElement} */ (byId("token"));
/** @type {Map<string, Table>} */
const shown = new Map();
/** @type {?Date} */
let drawnAt = null;
/** Ends the pause before the next refresh. */
let hurry = () => {};

/** Returns how many rows it shows. @type {(parent: string, content: import("./table.js").Content, wanted: string) => number} */
function drawTable(parent, content, wanted) {
  const table = shown.get(content.id) ?? new Table(content);
  if (!shown.has(content.id)) byId(parent).append(table.element);
  shown.set(content.id, table);
  return table.draw(content, wanted);
}

/** @type {(contents: import("./table.js").Content[], wanted: string) => void} */
function drawTables(contents, wanted) {
  const filled = contents.map((content) => ({ ...content, found: drawTable("tables", content, wanted) })).filter(({ found }) => found);
  reconcile(byId("contents"), filled, ({ id }) => id, () => html("a", []), (link, { id, title, count, found }) => {
    link.setAttribute("href", `#${id}`);
    setText(link, `${title} (${wanted ? found : count ?? found})`);
  });
  byId("no-match").hidden = !wanted || filled.length > 0;
  byId("overview").hidden = wanted !== "";
}

/** @type {(problems: import("./views.js").Problem[]) => void} */
function drawProblems(problems) {
  const make = () => html("li", [html("strong", []), html("p", []), html("small", [])]);
  reconcile(byId("problems"), problems, (problem) => problem.kind, make, (item, problem) => {
    item.className = problem.severity;
    const label = problem.severity === "fail" ? "Failure" : "Warning";
    [`${label}: ${problem.seen}`, `${problem.cause} ${problem.fix}`, `for ${duration(problem.age_seconds)}`]
      .forEach((text, place) => setText(item.children[place], text));
  });
  byId("well").hidden = problems.length > 0;
}

/** @type {(status: Status) => void} */
function drawOverview(status) {
  setText(byId("identity"), `${status.version} · up ${duration(status.uptime_seconds)}`);
  drawProblems(status.problems);
  reconcile(byId("figures"), figures(status), ([name]) => name, () => html("div", [html("dt", []), html("dd", [])]),
    (figure, texts) => texts.forEach((text, place) => setText(figure.children[place], text)));
  const width = Math.max(240, byId("throughput").clientWidth);
  byId("throughput").replaceChildren(...chart(status.history, [
    { label: "WireGuard", colour: "wireguard", field: "wireguard_bytes_per_second" },
    { label: "Peer relay", colour: "udp", field: "peer_relay_bytes_per_second" },
    { label: "DERP", colour: "derp", field: "derp_bytes_per_second" },
  ], 8, "bit/s", width));
  byId("drop-rate").replaceChildren(
    ...chart(status.history, [{ label: "All reasons", colour: "bad", field: "drops_per_second" }], 1, "/s", width));
  drawTable("services", serving(status), "");
}

/** Anything but "live" marks the figures as old. @type {(text: string) => void} */
function showLiveness(text) {
  const isOld = text !== "live";
  const age = isOld && drawnAt ? `: these figures are old, from ${drawnAt.toLocaleTimeString()}` : "";
  byId("liveness").textContent = !isOld && isSelected(document.body) ? "paused: text selected" : text + age;
  document.body.classList.toggle("old", isOld);
}

async function refresh() {
  const wanted = search.value.trim().toLowerCase();
  /** @type {Status} */
  const status = await (await call("status", { search: wanted })).json();
  const report = await usage(wanted, status.machines).catch(() => ({ month: "this month", months: [], machines: status.machines }));
  document.body.classList.remove("locked");
  drawTables(tables(status, report), wanted);
  drawOverview(status);
  drawnAt = new Date();
}

/** Draws until the relay asks for a token. */
async function follow() {
  for (;;) {
    const isHurried = new Promise((resume) => (hurry = () => resume(null)));
    try {
      await refresh();
      showLiveness("live");
    } catch (error) {
      showLiveness(messageOf(error));
      if (error instanceof Unauthorized) return askForToken(error.message === "wrong token");
    }
    await Promise.race([isHurried, new Promise((resume) => setTimeout(resume, REFRESH_MS))]);
  }
}

/** @type {(wasRefused: boolean) => void} */
function askForToken(wasRefused) {
  document.body.classList.add("locked");
  byId("refusal").hidden = !wasRefused;
  byId("login").hidden = false;
  token.value = "";
  token.focus();
}

search.addEventListener("input", () => hurry());
month.addEventListener("change", () => (hurry(), byId("machines").scrollIntoView()));
byId("kick").addEventListener("close", () => hurry());
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  byId("login").hidden = true;
  setToken(token.value);
  follow();
});
// The link that `relayd status` prints has the token in its fragment, which no server sees. It must not stay in the history.
const linked = new URLSearchParams(location.hash.slice(1)).get("token");
if (linked) {
  setToken(linked);
  history.replaceState(null, "", location.pathname);
}
follow();
