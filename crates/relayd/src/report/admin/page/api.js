// @ts-check
// Calls the admin listener with the operator's token.

const PATIENCE_MS = 10000;
/** In session storage, which ends with the tab. */
const TOKEN = "relayd-admin-token";

export class Unauthorized extends Error {}

/** A token is printable ASCII, and a header could not hold anything else. @type {(token: string) => void} */
export const setToken = (token) => sessionStorage.setItem(TOKEN, token.replace(/[^!-~]/g, ""));

/**
 * Posts if there is a body. Anything but success is an error, with the relay's own words.
 * @type {(route: string, query: Record<string, string>, body?: object) => Promise<Response>}
 */
export async function call(route, query, body) {
  const token = sessionStorage.getItem(TOKEN);
  const response = await fetch(`v1/${route}?${new URLSearchParams(query)}`, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(PATIENCE_MS),
  }).catch(() => Promise.reject(new Error("no answer")));
  if (response.status === 401) {
    sessionStorage.removeItem(TOKEN);
    throw new Unauthorized(token ? "wrong token" : "needs the token");
  }
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

/** @type {(error: unknown) => string} */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));
