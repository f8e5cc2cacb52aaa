// @ts-check
// Follows /v1/status, and keeps the page equal to it.

import { chart } from "./chart.js";
import { byId, html, reconcile, setText } from "./dom.js";
import { duration } from "./format.js";
import { Table } from "./table.js";
import { figures, serving, tables } from "./views.js";

/** @typedef {import("./views.js").Status} Status */

const REFRESH_MS = 2000;
const PATIENCE_MS = 6000;
/** In session storage, which ends with the tab. */
const TOKEN = "relayd-admin-token";

const search = /** @type {HTMLInputElement} */ (byId("search"));
/** @type {Map<string, Table>} */
const shown = new Map();
/** @type {?{status: Status, at: Date}} */
let latest = null;

/** @type {(parent: string, content: import("./table.js").Content, wanted: string) => void} */
function drawTable(parent, content, wanted) {
  const table = shown.get(content.id) ?? new Table(content);
  if (!shown.has(content.id)) byId(parent).append(table.element);
  shown.set(content.id, table);
  table.draw(content, wanted);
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
function draw(status) {
  document.querySelector("main")?.removeAttribute("hidden");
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
  tables(status).forEach((content) => drawTable("tables", content, search.value.trim().toLowerCase()));
}

/** Anything but "live" marks the figures as old. @type {(text: string) => void} */
function showLiveness(text) {
  const isOld = text !== "live";
  const age = isOld && latest ? `: these figures are old, from ${latest.at.toLocaleTimeString()}` : "";
  setText(byId("liveness"), text + age);
  document.body.classList.toggle("old", isOld);
}

/** Draws until the relay asks for a token. @type {(token: string) => Promise<void>} */
async function follow(token) {
  for (;;) {
    try {
      const headers = new Headers(token ? { Authorization: `Bearer ${token}` } : {});
      const response = await fetch("v1/status", { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
      if (response.status === 401) break;
      const answer = await response.json();
      if (response.ok) {
        latest = { status: answer, at: new Date() };
        sessionStorage.setItem(TOKEN, token);
        draw(answer);
      }
      showLiveness(response.ok ? "live" : answer.error);
    } catch {
      showLiveness("no answer");
    }
    await new Promise((resume) => setTimeout(resume, REFRESH_MS));
  }
  sessionStorage.removeItem(TOKEN);
  showLiveness(token ? "wrong token" : "needs the token");
  byId("login").hidden = false;
}

search.addEventListener("input", () => latest && draw(latest.status));
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  byId("login").hidden = true;
  // A token is printable ASCII, and a header could not hold anything else.
  follow(/** @type {HTMLInputElement} */ (byId("token")).value.replace(/[^!-~]/g, ""));
});
// The link that `relayd status` prints has the token in its fragment, which no server sees. It must not stay in the history.
const linked = new URLSearchParams(location.hash.slice(1)).get("token");
if (linked) history.replaceState(null, "", location.pathname);
follow((linked ?? sessionStorage.getItem(TOKEN) ?? "").replace(/[^!-~]/g, ""));
