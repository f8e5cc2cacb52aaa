// @ts-check
// A line chart of the relay's history.

import { html, svg } from "./dom.js";
import { duration, scaled } from "./format.js";

/**
 * @typedef {{age_seconds: number, derp_bytes_per_second: number, peer_relay_bytes_per_second: number,
 *   wireguard_bytes_per_second: number, drops_per_second: number}} Sample
 * @typedef {{label: string, colour: string, field: keyof Sample}} Series
 */

/** The least round number that is not below `value`. @type {(value: number) => number} */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}

/** @type {(samples: Sample[], series: Series[], factor: number, unit: string, width: number) => Element[]} */
export function chart(samples, series, factor, unit, width) {
  const [left, right, top, bottom] = [72, width - 4, 8, 132];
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
  return [svg("svg", { viewBox: `0 0 ${width} 152`, role: "img" }, ...grid, ...lines, ...times), html("div", legend, "legend")];
}
