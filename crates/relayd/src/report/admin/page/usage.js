// @ts-check
// The usage of the chosen month. Listing it reads the whole month, so it is asked for less often than the status.

import { call, messageOf } from "./api.js";
import { byId, reconcile, setText } from "./dom.js";

/** @typedef {import("./views.js").UsageReport} UsageReport */

const REUSE_MS = 30000;
const MONTHS_MS = 3600000;

export const month = /** @type {HTMLSelectElement} */ (byId("month"));
/** @type {?{report: UsageReport, question: string, at: number, isPresent: boolean}} */
let last = null;

/** @type {() => Record<string, string>} */
const chosen = () => (month.selectedIndex > 0 ? { month: month.value } : {});

/** The status has this month's heaviest machines, and those are newer. @type {(search: string, heaviest: UsageReport["machines"]) => Promise<UsageReport>} */
export async function usage(search, heaviest) {
  const query = { ...chosen(), search };
  const question = JSON.stringify(query);
  // Of the answer to the plain question only the list of months is shown.
  if (last?.question !== question || Date.now() > last.at + (last.isPresent && !search ? MONTHS_MS : REUSE_MS)) {
    // A fleet's database may be down.
    const response = await call("usage", query).catch(() => call("usage", { ...query, local: "" }));
    last = { report: await response.json(), question, at: Date.now(), isPresent: !("month" in query) };
    const { months, month: shown } = last.report;
    const present = last.isPresent ? shown : month.options[0].value;
    reconcile(month, [present, ...months.filter((it) => it !== present).reverse()], String, () => new Option(), setText);
  }
  return last.isPresent && !search ? { ...last.report, machines: heaviest } : last.report;
}

byId("csv").addEventListener("click", async () => {
  try {
    const href = URL.createObjectURL(await (await call("usage", { ...chosen(), format: "csv" })).blob());
    Object.assign(document.createElement("a"), { href, download: `relayd-usage-${month.value}.csv` }).click();
    setTimeout(() => URL.revokeObjectURL(href), REUSE_MS);
  } catch (error) {
    alert(messageOf(error));
  }
});
