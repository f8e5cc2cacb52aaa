// @ts-check
// What the page shows of /v1/status.

import { duration, rate, shortKey, size, used } from "./format.js";
import { confirmKick } from "./kick.js";

/**
 * @typedef {import("./table.js").Cell} Cell
 * @typedef {import("./table.js").Content} Content
 * @typedef {{name: string, user: ?string, tags: string[]}} Machine
 * @typedef {{bytes: number, quota: ?number}} Usage
 * @typedef {{tenant: ?string, bytes: number, bytes_per_second: number}} Session
 * @typedef {{kind: string, check: string, severity: string, seen: string, cause: string, fix: string,
 *   age_seconds: number}} Problem
 * @typedef {{month: string, months: string[],
 *   machines: (Machine & {tenant: ?string, key: ?string, bytes: Record<string, number>})[]}} UsageReport
 * @typedef {object} Status
 * @property {string} version
 * @property {number} uptime_seconds
 * @property {string} server_key
 * @property {?string} derp_url
 * @property {?string} pin
 * @property {?number} certificate_days_left
 * @property {Record<"derp" | "stun" | "peer_relay" | "wireguard_hub", ?string>} listeners
 * @property {string[]} advertised
 * @property {{listen: string, target: string, clients: number}[]} forwarded_ports
 * @property {string} admission
 * @property {Problem[]} problems
 * @property {import("./chart.js").Sample[]} history
 * @property {number} client_count
 * @property {number} endpoint_count
 * @property {number} flow_count
 * @property {(Session & {key: string, machine: ?Machine, address: string, path: string, age_seconds: number})[]} clients
 * @property {(Session & {vni: number, stage: string, addresses: (?string)[], machines: (?Machine)[],
 *   age_seconds: number})[]} endpoints
 * @property {(Session & {path: string, names: string[], addresses: string[], idle_seconds: number})[]} flows
 * @property {{names: string[], path: string, bytes_per_second: number}[]} pairs
 * @property {{name: string, key: ?string, machine: ?Machine, address: ?string, path: string,
 *   bytes_per_second: number}[]} top_talkers
 * @property {UsageReport["machines"]} machines
 * @property {{key: string, machine: ?Machine, round_trip_ms: ?number, loss_percent: ?number, way: string, why: string,
 *   advice: ?string}[]} links
 * @property {{who: string, seconds_left: ?number}[]} blocks
 * @property {?{servers: {name: string, health: string, version: string, clients: number, endpoints: number,
 *   bytes_per_second: number, mesh_links_up: number, mesh_links_down: string[], problems: string[]}[],
 *   connections: {key: string, name: string, tenant: ?string, server: string}[]}} fleet
 * @property {Usage} usage
 * @property {{name: string, clients: number, usage: Usage}[]} tenants
 * @property {{peer: string, address: ?string, state: string}[]} mesh
 * @property {{name: string, state: string, peers: number, home_region: ?number}[]} tailnets
 * @property {{service: string, reason: string, packets: number, meaning: string, advice: string}[]} drops
 * @property {{name: string, summary: string, problem: ?string}[]} host
 */

/** @type {Record<string, string>} */
const PATHS = {
  derp: "DERP", peer_relay: "peer relay", wireguard_hub: "hub", wireguard_forward: "forward", udp: "UDP",
  half_bridged: "half bridged",
};

/** @type {(label: string) => string} */
const path = (label) => PATHS[label] ?? label;
/** @type {(show: (value: number) => string) => (value: number) => Cell} */
const numeric = (show) => (value) => ({ text: show(value), order: value });
const [bytes, speed, time, count] = [size, rate, duration, (/** @type {number} */ n) => n.toLocaleString("en")].map(numeric);
/** @type {(value: ?number, unit: string) => ?Cell} */
const measured = (value, unit) => (value === null ? null : { text: `${value}${unit}`, order: value });
/** @type {(whole: string) => Cell} */
const key = (whole) => ({ text: shortKey(whole), whole });
/** @type {(name: string) => Cell | string} */
const nameOrKey = (name) => (name.startsWith("nodekey:") || name.endsWith("=") ? key(name) : name);
/** @type {(machine: ?Machine) => ?string} */
const owners = (machine) => [machine?.user, ...(machine?.tags ?? [])].filter(Boolean).join(", ") || null;
/** By the key, which no other machine has. @type {(who: ?string, name?: string) => Cell} */
const kick = (who, name) =>
  who ? { text: "Kick", act: () => confirmKick("Kick", who, shortKey(name ?? who)) } : { text: "" };
/** @type {(seconds: number) => Cell} */
const until = (seconds) => {
  const end = new Date(Date.now() + 1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return { text: `${end}, in ${duration(seconds)}`, order: seconds };
};
/** The relay looks through all rows of these, and sends those that match. */
const SEARCHED = ["pairs", "links", "machines", "clients", "endpoints", "flows"];

/** @type {(status: Status) => [string, string][]} */
export function figures(status) {
  const { certificate_days_left: days } = status;
  const last = status.history.at(-1);
  const total = last ? last.derp_bytes_per_second + last.peer_relay_bytes_per_second + last.wireguard_bytes_per_second : 0;
  return [
    ["Throughput", rate(total)],
    ["DERP clients", String(status.client_count)],
    ["UDP sessions", String(status.endpoint_count + status.flow_count)],
    ["This month", used(status.usage)],
    ["Certificate", days === null ? "no TLS" : `${Math.floor(days).toLocaleString("en")} days left`],
  ];
}

/** @type {(status: Status) => Content} */
export function serving({ listeners, derp_url, advertised, forwarded_ports, pin, admission, server_key }) {
  /** @type {(Cell | string | null)[][]} */
  const rows = [
    ["DERP", listeners.derp ? `TCP ${listeners.derp}, dialled as ${derp_url}` : "off"],
    ["STUN", listeners.stun ? `UDP ${listeners.stun}` : "off"],
    ["Peer relay", listeners.peer_relay ? `UDP ${listeners.peer_relay}, advertised as ${advertised.join(", ")}` : "off"],
    ...(listeners.wireguard_hub ? [["WireGuard hub", `UDP ${listeners.wireguard_hub}`]] : []),
    ...forwarded_ports.map(({ listen, target }) => ["Forward", `UDP ${listen} to ${target}`]),
    ...(listeners.derp ? [["Who may connect", admission], ["Server key", key(server_key)]] : []),
    ...(pin ? [["Pin", { text: `${pin.slice(0, 23)}…`, whole: pin }]] : []),
  ];
  return { id: "serving", title: "Serving", heads: ["What", "Where"], rows: rows.map((cells) => ({ id: String(cells[0]), cells })) };
}

/**
 * `cells` gives a row's identity, and then its cells.
 * @template Item
 * @param {string} id
 * @param {string} title
 * @param {string[]} heads
 * @param {Item[]} items
 * @param {(item: Item) => [unknown, ...(Cell | string | null)[]]} cells
 * @param {number} [total]
 * @returns {Content}
 */
function table(id, title, heads, items, cells, total) {
  const rows = items.map(cells).map(([identity, ...rest]) => ({ id: JSON.stringify(identity), cells: rest }));
  return { id, title, heads, rows, count: total, isSearched: SEARCHED.includes(id) };
}

/** @type {(status: Status, usage: UsageReport) => Content[]} */
export function tables(status, usage) {
  const names = new Map([...status.machines, ...usage.machines].map((it) => [it.key, it.name]));
  /** @type {(counts: Record<string, number>, ...names: string[]) => Cell} */
  const sum = (counts, ...names) => bytes(names.reduce((total, name) => total + (counts[name] ?? 0), 0));
  return [
    table("blocks", "Kept out", ["Who", "Machine", "Until", ""], status.blocks, ({ who, seconds_left: left }) =>
      [[who, left === null], nameOrKey(who), names.has(who) ? shortKey(names.get(who) ?? "") : null,
        left === null ? "the options change" : until(left),
        left === null ? "" : { text: "Lift", act: () => confirmKick("Lift", who, shortKey(names.get(who) ?? who)) }]),
    table("fleet", "Fleet", ["Server", "Health", "Version", "Clients", "Endpoints", "Rate", "Links up", "Links down", "Problems"],
      status.fleet?.servers ?? [], (it) =>
        [it.name, nameOrKey(it.name), it.health, it.version, count(it.clients), count(it.endpoints), speed(it.bytes_per_second),
          count(it.mesh_links_up), it.mesh_links_down.join(", "), it.problems.join(", ")]),
    table("whereabouts", "Connected in the fleet", ["Machine", "Key", "Tenant", "Server"], status.fleet?.connections ?? [], (it) =>
      [[it.key, it.server], nameOrKey(it.name), key(it.key), it.tenant, nameOrKey(it.server)]),
    table("talkers", "Top talkers", ["Sender", "User or tags", "Address", "Path", "Rate", ""], status.top_talkers, (it) =>
      [[it.name, it.path], nameOrKey(it.machine?.name ?? it.name), owners(it.machine), it.address, path(it.path),
        speed(it.bytes_per_second), kick(it.key, it.machine?.name)]),
    table("pairs", "Talking now", ["Machine", "Peer", "Path", "Rate"], status.pairs, (it) =>
      [it.names, ...it.names.map(nameOrKey), path(it.path), speed(it.bytes_per_second)]),
    table("links", "Links", ["Machine", "Round trip", "Loss", "Receives by", "What would help"], status.links, (it) =>
      [it.key, nameOrKey(it.machine?.name ?? it.key), measured(it.round_trip_ms, " ms"), measured(it.loss_percent, "%"),
        `${path(it.way)}: ${it.why}`, it.advice]),
    table("machines", `Sent in ${usage.month}`, ["Machine", "User or tags", "Key", "Tenant", "DERP", "Peer relay", "WireGuard", "Total", ""],
      usage.machines, (it) =>
        [[it.tenant, it.name], shortKey(it.name), owners(it), it.key && key(it.key), it.tenant, sum(it.bytes, "derp", "mesh"),
          sum(it.bytes, "peer_relay"), sum(it.bytes, "wireguard_hub", "wireguard_forward"),
          sum(it.bytes, ...Object.keys(it.bytes)), kick(it.key, it.name)]),
    table("clients", "DERP clients", ["Machine", "User or tags", "Key", "Address", "Path", "Tenant", "Age", "Rate", ""],
      status.clients, (it) =>
        [[it.key, it.address], it.machine?.name ?? null, owners(it.machine), key(it.key), it.address, path(it.path),
          it.tenant, time(it.age_seconds), speed(it.bytes_per_second), kick(it.key, it.machine?.name)], status.client_count),
    table("endpoints", "Peer-relay endpoints", ["VNI", "Side", "Other side", "Stage", "Age", "Sent", "Rate"],
      status.endpoints, (it) =>
        [it.vni, { text: String(it.vni) },
          ...it.addresses.map((address, side) => `${it.machines[side]?.name ?? ""} ${address ?? "unbound"}`.trim()),
          it.stage.replaceAll("_", " "), time(it.age_seconds), bytes(it.bytes), speed(it.bytes_per_second)],
      status.endpoint_count),
    table("flows", "WireGuard sessions", ["Side", "Other side", "Addresses", "Path", "Idle", "Sent", "Rate"], status.flows, (it) =>
      [it.addresses, ...it.names.map(nameOrKey), it.addresses.join(" ↔ "), path(it.path), time(it.idle_seconds),
        bytes(it.bytes), speed(it.bytes_per_second)], status.flow_count),
    table("tenants", "Tenants", ["Name", "Clients", "This month"], status.tenants, (it) =>
      [it.name, it.name, count(it.clients), { text: used(it.usage), order: it.usage.bytes }]),
    table("drops", "Drops since the start", ["Service", "Reason", "Packets", "Meaning", "What to do"], status.drops, (it) =>
      [[it.service, it.reason], path(it.service), it.reason, count(it.packets), it.meaning, it.advice]),
    table("tailnets", "Tailnets", ["Name", "State", "Nodes", "Home region"], status.tailnets, (it) =>
      [it.name, it.name, it.state, count(it.peers), it.home_region?.toString() ?? null]),
    table("mesh", "Mesh", ["Peer", "Address", "State"], status.mesh, (it) => [[it.peer, it.address], it.peer, it.address, it.state]),
    table("host", "Host", ["What", "State", "Advice"], status.host, (it) => [it.name, it.name, it.summary, it.problem]),
  ];
}
