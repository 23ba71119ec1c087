import { address, get } from "../api.js";
import { h, table } from "../dom.js";
import { caseLink, time, words } from "../format.js";

const PAGE = 100;

const isBlank = (value) =>
  value == null || value === "" || (typeof value === "object" && !Object.keys(value).length);

function spell(value) {
  if (Array.isArray(value)) return value.map(spell).join(", ").replaceAll("., ", ". ");
  if (typeof value !== "object" || value === null) return String(value);
  const given = Object.entries(value).filter(([, each]) => !isBlank(each));
  return given.map(([name, each]) => `${name}: ${spell(each)}`).join("; ");
}

export const EVENT_COLUMNS = [
  ["Time", (row) => time(row.at, true), "tight"],
  ["Event", (row) => words(row.event), "tight"],
  ["By", (row) => row.actor ?? "Couchside", "tight"],
  ["Detail", (row) => spell(row.detail), "wide"],
];

export async function auditPage({ query }) {
  const events = await get("/audit", { ...query, limit: PAGE });
  function onsubmit(submitted) {
    submitted.preventDefault();
    const typed = Object.fromEntries(new FormData(submitted.target));
    location.hash = address("#/audit", {
      ...typed,
      event: typed.event.trim().toLowerCase().replaceAll(" ", "_"),
    });
  }
  const filters = h(
    "form.bar",
    { onsubmit },
    h("input", {
      name: "case",
      type: "number",
      min: 1,
      value: query.case,
      placeholder: "Case",
      "aria-label": "Case",
    }),
    h("input", { name: "event", value: query.event, placeholder: "Event", "aria-label": "Event" }),
    h("button", "Filter"),
  );
  const older = events.length === PAGE && address("#/audit", { ...query, before: events.at(-1).id });
  return h(
    "div.page",
    h(
      "div.bar",
      h("h1", "Audit trail"),
      h("span.spacer"),
      filters,
      h("a.button", { href: "/api/audit.csv", download: true }, "Export all as CSV"),
    ),
    table(
      EVENT_COLUMNS.toSpliced(2, 0, ["Case", (row) => caseLink(row.case), "tight"]),
      events,
      "No event matches.",
    ),
    older && h("div.buttons", h("a.button", { href: older }, "Older")),
  );
}
