// Shows the page that the address names: #/name/id?query.
import { get, session } from "./api.js";
import { casePage } from "./case/page.js";
import { h, put } from "./dom.js";
import { showNavigation } from "./navigation.js";
import { loginPage } from "./pages/login.js";
import { look, notify } from "./watch.js";

/** Only a case's page is loaded at once, so that a link to a case shows its image soon. */
const later = (file, name) => async (context) => (await import(`./pages/${file}.js`))[name](context);

const PAGES = new Map([
  ["queue", later("queue", "queuePage")],
  ["cases/", casePage],
  ["patients", later("patients", "patientsPage")],
  ["patients/", later("course", "coursePage")],
  ["plans/", later("plan", "planPage")],
  ["department", later("department", "departmentPage")],
  ["accuracy", later("accuracy", "accuracyPage")],
  ["audit", later("audit", "auditPage")],
  ["users", later("accounts", "usersPage")],
  ["account", later("accounts", "accountPage")],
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
