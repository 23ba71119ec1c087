// The server's API, as review/schemas.py describes it.

const ROLES = ["viewer", "reviewer", "admin"];

/** Holds who is logged in, and fires "ended" when the server says that no one is. */
export const session = Object.assign(new EventTarget(), { me: null });
export const may = (role) => ROLES.indexOf(session.me?.role) >= ROLES.indexOf(role);

export function address(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return `${path}${given.size ? "?" : ""}${given}`;
}

export async function request(path, options) {
  const response = await fetch(`/api${path}`, options).catch(() => {
    throw new Error("The server does not answer.");
  });
  if (response.ok) return response;
  if (response.status === 401 && session.me) session.dispatchEvent(new Event("ended"));
  const body = await response.json().catch(() => ({}));
  const error = new Error(body.message ?? `The server answered with status ${response.status}.`);
  throw Object.assign(error, { status: response.status, code: body.code });
}

export async function get(path, query) {
  // A request that hangs must not pass for a queue with nothing new.
  return (await request(address(path, query), { signal: AbortSignal.timeout(20_000) })).json();
}

export async function send(path, body = {}, method = "POST") {
  const headers = { "Content-Type": "application/json", "X-CSRF-Token": session.me?.csrf ?? "" };
  const response = await request(path, { method, headers, body: JSON.stringify(body) });
  return response.status === 204 ? null : response.json();
}
