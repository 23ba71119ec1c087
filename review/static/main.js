// Shows the page that the address names: #/name/id?query.
import { get, session } from "./api.js";
import { casePage } from "./case/page.js";
import { h, put } from "./dom.js";
import { showNavigation } from "./navigation.js";
import { accountPage, usersPage } from "./pages/accounts.js";
import { accuracyPage } from "./pages/accuracy.js";
import { auditPage } from "./pages/audit.js";
import { coursePage } from "./pages/course.js";
import { departmentPage } from "./pages/department.js";
import { loginPage } from "./pages/login.js";
import { patientsPage } from "./pages/patients.js";
import { planPage } from "./pages/plan.js";
import { queuePage } from "./pages/queue.js";
import { look, notify } from "./watch.js";

const PAGES = new Map([
  ["queue", queuePage],
  ["cases/", casePage],
  ["patients", patientsPage],
  ["patients/", coursePage],
  ["plans/", planPage],
  ["department", departmentPage],
  ["accuracy", accuracyPage],
  ["audit", auditPage],
  ["users", usersPage],
  ["account", accountPage],
]);
const main = document.querySelector("main");
let leaving = new AbortController();

const failure = (message) => h("div.page", h("p.banner.bad", { role: "alert" }, message));

/** A page gets its id and query, a signal that it has been left, and a way to load itself again. */
async function show() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const [, name = "queue", id, search] = location.hash.match(/^#\/(\w+)(?:\/(\d+))?(?:\?(.*))?/) ?? [];
  const page = !session.me || name === "login" ? loginPage : PAGES.get(id ? `${name}/` : name);
  const query = Object.fromEntries(new URLSearchParams(search));
  for (const dialog of document.querySelectorAll("dialog")) dialog.remove();
  showNavigation(name);
  put(main); // the last patient must not stay on the screen under the next one's address
  const loading =
    page?.({ id, query, signal, reload: show }) ?? Promise.reject(new Error("There is no such page."));
  const content = await loading.catch((error) => failure(error.message));
  if (signal.aborted) return;
  put(main, content).querySelector("[autofocus]")?.focus();
  look();
}

session.addEventListener("ended", () => {
  [session.me, session.ended] = [null, true];
  notify("Couchside has logged you out", "Log in again to hear of new cases.", location.hash);
  show();
});
addEventListener("hashchange", show);
session.me = await get("/session").catch(() => null);
show();
