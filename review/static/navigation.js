import { may, send, session } from "./api.js";
import { button, h, link, put } from "./dom.js";
import { canNotify, watch } from "./watch.js";

const PLACES = [
  ["queue", "Queue", "viewer"],
  ["patients", "Patients", "viewer"],
  ["department", "Department", "viewer"],
  ["accuracy", "Accuracy", "viewer"],
  ["audit", "Audit trail", "admin"],
  ["users", "Users", "admin"],
];
const PARENTS = { cases: "queue", plans: "patients" };
const count = h("b.count", { hidden: true });

watch.addEventListener("queue", () => {
  const waiting = watch.latest.cases.filter((each) => ["now", "soon"].includes(each.urgency)).length;
  [count.textContent, count.hidden] = [waiting, !waiting];
  document.title = waiting ? `(${waiting}) Couchside` : "Couchside";
});

async function logOut() {
  await send("/logout");
  location.replace("/");
}

function notifications(redraw) {
  if (canNotify() === "granted") return null;
  if (canNotify() !== "default") return h("span.warn", "Notifications are blocked in this browser");
  return button("Turn on notifications", () => Notification.requestPermission().then(redraw), "warn");
}

export function showNavigation(page) {
  const nav = document.querySelector("nav");
  nav.hidden = !session.me;
  if (!session.me) return;
  const places = PLACES.filter(([, , role]) => may(role)).map(([name, label]) =>
    h(
      "a",
      { href: `#/${name}`, "aria-current": name === (PARENTS[page] ?? page) && "page" },
      label,
      name === "queue" && count,
    ),
  );
  put(
    nav,
    h("span.brand", h("img", { src: "/static/icon.svg", alt: "" }), "Couchside"),
    places,
    h("span.spacer"),
    notifications(() => showNavigation(page)),
    link("#/account", `${session.me.name} (${session.me.role})`),
    button("Log out", logOut),
  );
}
