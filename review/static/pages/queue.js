import { address, get, may, send } from "../api.js";
import { ask } from "../dialog.js";
import { button, card, h, link, put, select, table } from "../dom.js";
import {
  STATES,
  badge,
  caseBadges,
  caseLink,
  duration,
  fixed,
  personName,
  stamp,
  time,
  words,
} from "../format.js";
import { notice } from "../notice.js";
import { remedyButtons } from "../remedies.js";
import { watch } from "../watch.js";

const LISTS = { open: "Open", quiet: "Quiet", all: "All cases" };
const EMPTY = {
  open: "Nothing is waiting.",
  quiet: "No scan is without a plan, and none was dismissed.",
  all: "No scan has arrived yet.",
};
const PAGE = 50;
const SHOWN_REASONS = 2;

export async function queuePage({ query, signal }) {
  let here = location.hash;
  const { list: given, offset: start, ...typed } = query;
  const list = given in LISTS ? given : "open";
  const [tabs, rows, problems] = [h("div.tabs"), h("div.queue"), h("div")];
  const csv = h("a.button", { download: true }, "Export CSV");
  const first = await get("/cases", { list, limit: 1 });
  const filters = filterForm(typed, first.machines, () => turnTo(0));
  let [offset, asked, shown] = [Number(start) || 0, 0, ""];

  function turnTo(wanted) {
    offset = wanted;
    refresh();
  }

  async function refresh() {
    const [turn, chosen] = [++asked, Object.fromEntries(new FormData(filters))];
    const loading = [get("/cases", { ...chosen, list, offset, limit: PAGE }), get("/problems")];
    const [answer, others, error] = await Promise.all(loading).catch((error) => [null, null, error]);
    // The address changes a moment before the signal tells of it.
    if (turn !== asked || signal.aborted || location.hash !== here) return;
    history.replaceState(null, "", address("#/queue", { list: list !== "open" && list, ...chosen, offset }));
    here = location.hash;
    csv.href = address("/api/cases.csv", chosen);
    // Rows are left alone until they change, so that a click or the focus is not lost.
    const fingerprint = JSON.stringify([{ ...answer, now: null }, others, chosen, error?.message]);
    if (fingerprint !== shown && error) put(rows, h("p.banner.bad", error.message));
    else if (fingerprint !== shown) draw(answer, others, chosen);
    shown = fingerprint;
    for (const clock of answer ? rows.querySelectorAll("time") : []) {
      clock.textContent = duration((new Date(answer.now) - new Date(clock.dateTime)) / 1000);
    }
  }

  function draw(answer, others, chosen) {
    const tab = ([name, label]) =>
      h(
        "a",
        { href: address("#/queue", { list: name, ...chosen }), "aria-current": name === list && "page" },
        label,
        " ",
        h("small", answer[name]),
      );
    const pages = [
      offset > 0 && button("Previous", () => turnTo(Math.max(offset - PAGE, 0))),
      answer.more && button("Next", () => turnTo(offset + PAGE)),
    ];
    const empty = Object.values(chosen).some(Boolean)
      ? `No case under “${LISTS[list]}” matches.`
      : EMPTY[list];
    put(tabs, Object.entries(LISTS).map(tab));
    put(rows, table(columns(list, refresh), answer.cases, empty), h("div.buttons", pages));
    rows.querySelectorAll("tbody tr").forEach((row, i) => {
      row.className = answer.cases[i].urgency;
      row.onclick = ({ target }) =>
        void (target.closest("a, button") || (location.hash = `#/cases/${answer.cases[i].id}`));
    });
    put(problems, others.length > 0 && card("Other problems", table(problemColumns(refresh), others)));
  }

  await refresh();
  watch.addEventListener("queue", refresh, { signal });
  return h(
    "div.page",
    h("div.bar", tabs, h("span.spacer"), filters, csv),
    rows,
    problems,
    h("footer", notice()),
  );
}

function filterForm({ q, state, machine, since, until }, machines, changed) {
  const states = Object.keys(STATES).map((name) => [name, words(name)]);
  return h(
    "form.bar",
    { oninput: changed, onsubmit: (event) => event.preventDefault() },
    h("input", {
      type: "search",
      name: "q",
      value: q,
      maxlength: 200,
      placeholder: "Name or ID",
      "aria-label": "Search",
    }),
    select({ name: "state", "aria-label": "State" }, [["", "Any state"], ...states], state),
    select(
      { name: "machine", "aria-label": "Machine" },
      [["", "Any machine"], ...machines.map((name) => [name, name])],
      machine,
    ),
    h("label", "From ", h("input", { type: "date", name: "since", value: since })),
    h("label", "to ", h("input", { type: "date", name: "until", value: until })),
  );
}

const columns = (list, refresh) => [
  list === "open"
    ? ["Waiting", (row) => [h("time", { datetime: row.received }), urgency(row)], "tight"]
    : ["Received", (row) => time(row.received), "tight"],
  [
    "Patient",
    ({ id, patient }) => [
      link(`#/cases/${id}`, h("b", personName(patient.name))),
      h("small", patient.dicom_id),
    ],
    "who",
  ],
  ["Machine", (row) => [row.machine, h("small", stamp(row.scanned))], "tight"],
  ["State", (row) => h("div.stack", caseBadges(row)), "tight"],
  [
    h("span", { title: "The lowest bound on the Dice of an organ or target" }, "Lowest score"),
    (row) => [h("b", fixed(row.lowest_bound)), h("small", row.lowest_structure)],
  ],
  ["Reason", reasons, "wide"],
  [
    "",
    (row) => h("div.buttons", row.remedies.includes("review") && review(row), remedyButtons(row, refresh)),
    "tight",
  ],
];

const urgency = (row) =>
  row.urgency === "now" && h("small.warn", row.opened ? "Urgent, opened" : "Urgent, unseen");
const review = (row) =>
  h("a.button.primary", { href: `#/cases/${row.id}` }, may("reviewer") ? "Review" : "View");

function reasons({ reasons: all }) {
  const more = all.length - SHOWN_REASONS;
  return [
    all.slice(0, SHOWN_REASONS).map((reason) => h("div", reason)),
    more > 0 && h("small", `and ${more} more`),
  ];
}

const KINDS = { alert: "Alert", refused: "Refused", plan: "Plan", ct: "Planning CT" };

const problemColumns = (refresh) => [
  ["Kind", (problem) => badge(problem.kind === "alert" ? "bad" : "warn", KINDS[problem.kind]), "tight"],
  ["About", (problem) => problem.about],
  ["Reason", (problem) => problem.reason, "wide"],
  [
    "",
    (problem) => [caseLink(problem.case), problem.series && may("reviewer") && acceptCt(problem, refresh)],
    "tight",
  ],
];

const acceptCt = ({ about, reason, series }, refresh) =>
  button("Accept as complete", () =>
    ask({
      title: "Accept the planning CT as complete",
      body: [h("p.whose", about), h("p", reason)],
      label: "Accept",
      act: () => send(`/series/${series}/accept`).then(refresh),
    }),
  );
