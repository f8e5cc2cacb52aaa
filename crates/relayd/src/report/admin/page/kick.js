// @ts-check
// Kicks a machine, or lifts that, once the operator has confirmed it.

import { call, messageOf } from "./api.js";
import { byId } from "./dom.js";

const dialog = /** @type {HTMLDialogElement} */ (byId("kick"));
const time = /** @type {HTMLSelectElement} */ (byId("kick-time"));

/** `who` is as for `relayd kick`. @type {(verb: "Kick" | "Lift", who: string, name: string) => void} */
export function confirmKick(verb, who, name) {
  byId("kick-question").textContent = verb === "Kick" ? `Keep ${name} out?` : `Let ${name} back in?`;
  byId("kick-for").hidden = verb !== "Kick";
  byId("kick-confirm").textContent = verb;
  byId("kick-error").textContent = "";
  byId("kick-confirm").onclick = () =>
    call("kick", {}, { who, seconds: verb === "Kick" ? Number(time.value) : 0 })
      .then(() => dialog.close(), (error) => (byId("kick-error").textContent = messageOf(error)));
  dialog.showModal();
}

byId("kick-cancel").addEventListener("click", () => dialog.close());
