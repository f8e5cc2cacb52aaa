// @ts-check
// Draws /v1/status. Whatever the relay says goes into text nodes, never into markup.

/**
 * @typedef {{age_seconds: number, derp_bytes_per_second: number, peer_relay_bytes_per_second: number,
 *   wireguard_bytes_per_second: number, drops_per_second: number}} Sample
 * @typedef {{bytes: number, quota: ?number}} Usage
 * @typedef {{tenant: ?string, bytes_per_second: number}} Flow
 * @typedef {Flow & {age_seconds: number, bytes: number}} Session
 * @typedef {{label: string, colour: string, field: keyof Sample}} Series
 * @typedef {object} Status
 * @property {string} version
 * @property {number} uptime_seconds
 * @property {?string} derp_url
 * @property {?string} pin
 * @property {?number} certificate_days_left
 * @property {string[]} verifiers_down
 * @property {Sample[]} history
 * @property {number} client_count
 * @property {number} endpoint_count
 * @property {(Session & {key: string, address: string, path: string})[]} clients
 * @property {(Session & {vni: number, stage: string, addresses: (?string)[]})[]} endpoints
 * @property {(Flow & {name: string, address: ?string, path: string})[]} top_talkers
 * @property {Usage} usage
 * @property {{name: string, clients: number, usage: Usage}[]} tenants
 * @property {{peer: string, address: ?string, state: string, problem: ?string}[]} mesh
 * @property {{name: string, state: string, peers: number, home_region: ?number, problem: ?string,
 *   missing_grant: ?string}[]} tailnets
 * @property {{service: string, reason: string, packets: number}[]} drops
 * @property {{name: string, summary: string, problem: ?string}[]} host
 */

const REFRESH_MS = 2000;
const PATIENCE_MS = 10000;

/** @type {(id: string) => HTMLElement} */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {(tag: string, children: (Node | string)[], className?: string) => HTMLElement} */
function html(tag, children, className = "") {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** @type {(tag: string, attributes: Record<string, string | number>, ...children: (Node | string)[]) => Element} */
function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, String(value)));
  element.append(...children);
  return element;
}

/** @type {(value: number, unit: string) => string} */
function scaled(value, unit) {
  const power = Math.min(5, Math.max(0, Math.floor(Math.log10(value) / 3)));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T", "P"][power]}${unit}`;
}

/** @type {(bytesPerSecond: number) => string} */
const rate = (bytesPerSecond) => scaled(8 * bytesPerSecond, "bit/s");
/** @type {(bytes: number) => string} */
const size = (bytes) => scaled(bytes, "B");
/** @type {(name: string) => string} */
const shortKey = (name) => (name.length > 24 ? `${name.slice(0, 20)}…` : name);
/** @type {(usage: Usage) => string} */
const used = ({ bytes, quota }) => size(bytes) + (quota === null ? "" : ` of ${size(quota)}`);

/** @type {(seconds: number) => string} */
function duration(seconds) {
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

/** The least round number that is not below `value`. @type {(value: number) => number} */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}

/** @type {(samples: Sample[], series: Series[], factor: number, unit: string) => Element[]} */
function chart(samples, series, factor, unit) {
  const [left, right, top, bottom] = [72, 556, 8, 132];
  const span = Math.max(60, samples[0]?.age_seconds ?? 0);
  const peak = roundUp(Math.max(2, ...series.flatMap(({ field }) => samples.map((at) => factor * at[field]))));
  /** @type {(value: number) => number} */
  const y = (value) => bottom - ((bottom - top) * value) / peak;
  const grid = [0, peak / 2, peak].flatMap((value) => [
    svg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    svg("text", { x: left - 6, y: y(value) + 4, "text-anchor": "end" }, scaled(value, unit)),
  ]);
  const lines = series.map(({ colour, field }) => {
    const points = samples.map((at) => `${right - ((right - left) * at.age_seconds) / span},${y(factor * at[field])}`);
    return svg("polyline", { class: colour, points: points.join(" ") });
  });
  const times = [
    svg("text", { x: left, y: 148 }, `${duration(span)} ago`),
    svg("text", { x: right, y: 148, "text-anchor": "end" }, "now"),
  ];
  const legend = series.map(({ label, colour, field }) =>
    html("span", [`${label} ${scaled(factor * (samples.at(-1)?.[field] ?? 0), unit)}`], colour));
  return [svg("svg", { viewBox: "0 0 560 152", role: "img" }, ...grid, ...lines, ...times), html("div", legend, "legend")];
}

/** @type {(title: string, heads: string[], rows: (string | number | null)[][]) => HTMLElement} */
function table(title, heads, rows) {
  /** @type {(tag: string, cells: (string | number | null)[]) => HTMLElement} */
  const row = (tag, cells) => html("tr", cells.map((cell) => html(tag, [String(cell ?? "–")])));
  const body = html("table", [row("th", heads), ...rows.map((cells) => row("td", cells))]);
  return html("section", [html("h2", [title]), rows.length > 0 ? body : html("p", ["None"], "empty")]);
}

/** @type {(status: Status) => string[]} */
function problems(status) {
  const { certificate_days_left: days, usage } = status;
  const quotas = [{ name: "The relay", usage }, ...status.tenants];
  return [
    ...(days !== null && days <= 0 ? ["There is no valid certificate, so clients refuse DERP."] : []),
    ...status.verifiers_down.map((name) => `Admission: ${name} is down.`),
    ...quotas.flatMap(({ name, usage: { bytes, quota } }) =>
      quota !== null && bytes >= quota ? [`${name} has used its monthly quota.`] : []),
    ...status.tailnets.flatMap(({ name, state, problem, missing_grant }) => {
      const text = problem ?? (state === "connected" ? missing_grant : null);
      return text === null ? [] : [`Tailnet ${name}: ${text}`];
    }),
    ...status.mesh.flatMap(({ peer, problem }) => (problem === null ? [] : [`Mesh link to ${peer}: ${problem}`])),
    ...status.host.flatMap(({ name, summary, problem }) => (problem === null ? [] : [`${name}: ${summary}. ${problem}`])),
  ];
}

/** @type {(status: Status) => [string, string][]} */
function figures(status) {
  const { certificate_days_left: days, usage } = status;
  const last = status.history.at(-1);
  const total = last ? last.derp_bytes_per_second + last.peer_relay_bytes_per_second + last.wireguard_bytes_per_second : 0;
  return [
    ["Throughput", rate(total)],
    ["DERP clients", String(status.client_count)],
    ["Endpoints", String(status.endpoint_count)],
    ["This month", usage.bytes > 0 || usage.quota !== null ? used(usage) : "no quota"],
    [status.pin === null ? "Certificate" : "Certificate (self-signed)",
      days === null ? "no TLS" : `${Math.floor(days).toLocaleString("en")} days left`],
  ];
}

/** @type {(status: Status) => HTMLElement[]} */
function tables(status) {
  /** @type {(title: string, shown: unknown[], count: number) => string} */
  const busiest = (title, shown, count) => (shown.length < count ? `${title}: the busiest ${shown.length} of ${count}` : title);
  /** @type {(session: Session) => (string | null)[]} */
  const flow = (it) => [it.tenant, duration(it.age_seconds), size(it.bytes), rate(it.bytes_per_second)];
  const flowHeads = ["Tenant", "Age", "Sent", "Rate"];
  return [
    table("Top talkers", ["Sender", "Address", "Path", "Tenant", "Rate"],
      status.top_talkers.map((it) => [shortKey(it.name), it.address, it.path, it.tenant, rate(it.bytes_per_second)])),
    html("div", [
      table("Tenants", ["Name", "Clients", "This month"], status.tenants.map((it) => [it.name, it.clients, used(it.usage)])),
      table("Drops since the start", ["Service", "Reason", "Packets"],
        status.drops.map((it) => [it.service, it.reason, it.packets.toLocaleString("en")])),
      table("Mesh", ["Peer", "Address", "State"], status.mesh.map((it) => [it.peer, it.address, it.state])),
      table("Tailnets", ["Name", "State", "Nodes", "Home region"],
        status.tailnets.map((it) => [it.name, it.state, it.peers, it.home_region])),
    ], "columns"),
    table(busiest("Endpoints", status.endpoints, status.endpoint_count), ["VNI", "Path", "Stage", ...flowHeads],
      status.endpoints.map((it) => [it.vni, it.addresses.map((side) => side ?? "unbound").join(" ↔ "), it.stage, ...flow(it)])),
    table(busiest("Clients", status.clients, status.client_count), ["Key", "Address", "Path", ...flowHeads],
      status.clients.map((it) => [shortKey(it.key), it.address, it.path, ...flow(it)])),
    table("Host", ["What", "State"], status.host.map((it) => [it.name, it.summary])),
  ];
}

/** @type {(status: Status) => void} */
function draw(status) {
  const identity = [status.version, status.derp_url, `up ${duration(status.uptime_seconds)}`];
  byId("identity").textContent = identity.filter(Boolean).join(" · ");
  byId("problems").replaceChildren(...problems(status).map((text) => html("li", [text])));
  byId("figures").replaceChildren(...figures(status).map(([name, value]) => html("div", [html("dt", [name]), html("dd", [value])])));
  byId("throughput").replaceChildren(...chart(status.history, [
    { label: "WireGuard", colour: "wireguard", field: "wireguard_bytes_per_second" },
    { label: "Peer relay", colour: "udp", field: "peer_relay_bytes_per_second" },
    { label: "DERP", colour: "derp", field: "derp_bytes_per_second" },
  ], 8, "bit/s"));
  byId("drop-rate").replaceChildren(...chart(status.history, [{ label: "All reasons", colour: "bad", field: "drops_per_second" }], 1, "/s"));
  byId("tables").replaceChildren(...tables(status));
  document.querySelector("main")?.removeAttribute("hidden");
}

/** @type {(text: string) => void} */
function showLiveness(text) {
  Object.assign(byId("liveness"), { textContent: text, className: text === "live" ? "" : "bad" });
}

/** Draws until the relay asks for a token. @type {(token: string) => Promise<void>} */
async function follow(token) {
  for (;;) {
    try {
      const headers = new Headers(token ? { Authorization: `Bearer ${token}` } : {});
      const response = await fetch("v1/status", { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
      if (response.status === 401) break;
      const answer = await response.json();
      if (response.ok) draw(answer);
      showLiveness(response.ok ? "live" : answer.error);
    } catch {
      showLiveness("no answer: these figures are old");
    }
    await new Promise((resume) => setTimeout(resume, REFRESH_MS));
  }
  showLiveness(token ? "wrong token" : "needs the token");
  byId("login").hidden = false;
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  byId("login").hidden = true;
  // A token is printable ASCII, and a header could not hold anything else.
  follow(/** @type {HTMLInputElement} */ (byId("token")).value.replace(/[^!-~]/g, ""));
});
follow("");
