// Watches the queue from every page, and says when it cannot.
import { get, session } from "./api.js";
import { h, put } from "./dom.js";

/** Fires "queue" with each fresh look at the open cases, which `latest` holds. */
export const watch = Object.assign(new EventTarget(), { latest: null });
export const WATCHED = 200;
let [alerts, looking] = [null, false];

export const canNotify = () => window.Notification?.permission;

/** Notifications can show on a locked screen, so they never name a patient. */
export function notify(title, body, hash) {
  if (canNotify() !== "granted") return;
  const notification = new Notification(title, { body, requireInteraction: true });
  notification.onclick = () => {
    window.focus();
    location.hash = hash;
    notification.close();
  };
}

function announce(cases) {
  for (const { id, state, machine, alerts: count } of alerts ? cases : []) {
    if (count <= (alerts.get(id) ?? 0)) continue;
    const need = `${count > 1 ? "still " : ""}needs ${state === "needs_review" ? "review" : "attention"}`;
    notify(`Case ${id} ${need}`, machine, `#/cases/${id}`);
  }
  alerts = new Map(cases.map((each) => [each.id, each.alerts]));
}

const warn = (message) => {
  const trouble = document.querySelector("#trouble");
  if (trouble.textContent !== message) put(trouble, message && h("p.banner.bad", message));
};

export async function look() {
  if (looking || !session.me) return;
  looking = true;
  try {
    const { cases, services_down: down } = (watch.latest = await get("/cases", { limit: WATCHED }));
    announce(cases);
    warn(down.length ? `Not running: ${down.join(", ")}. Scans may not be received, adapted or sent.` : "");
    watch.dispatchEvent(new Event("queue"));
  } catch (error) {
    warn(session.me ? `${error.message} What you see may be out of date.` : "");
  } finally {
    looking = false;
  }
}

new Worker(new URL("ticker.js", import.meta.url)).onmessage = look;
