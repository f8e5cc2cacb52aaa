// @ts-check
// Numbers and names as people read them.

/** @type {(value: number, unit: string) => string} */
export function scaled(value, unit) {
  const power = Math.min(5, Math.max(0, Math.floor(Math.log10(value) / 3)));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T", "P"][power]}${unit}`;
}

/** @type {(bytesPerSecond: number) => string} */
export const rate = (bytesPerSecond) => scaled(8 * bytesPerSecond, "bit/s");
/** @type {(bytes: number) => string} */
export const size = (bytes) => scaled(bytes, "B");
/** @type {(name: string) => string} */
export const shortKey = (name) => (name.startsWith("nodekey:") ? `${name.slice(0, 20)}…` : name);
/** @type {(usage: {bytes: number, quota: ?number}) => string} */
export const used = ({ bytes, quota }) => size(bytes) + (quota === null ? "" : ` of ${size(quota)}`);

/** @type {(seconds: number) => string} */
export function duration(seconds) {
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}
