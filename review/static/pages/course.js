// One patient: the plans, and each structure from fraction to fraction.
import { get, may, send } from "../api.js";
import { chart, ticks } from "../chart.js";
import { ask } from "../dialog.js";
import { button, card, h, link, table } from "../dom.js";
import {
  badge,
  caseLink,
  change,
  fixed,
  length,
  personName,
  stamp,
  stateBadge,
  time,
  words,
} from "../format.js";
import { notice } from "../notice.js";
import { planBadges } from "./plan.js";

const NOTABLE = { body: 0.05, other: 0.15 };

export async function coursePage({ id, reload }) {
  const { patient, plans, fractions, expected } = await get(`/patients/${id}`);
  const confirmed = (label, text, act) =>
    may("reviewer") &&
    button(label, () => ask({ title: label, label, body: h("p", text), act: () => act().then(reload) }));
  const mark = (plan) => () => send(`/patients/${id}/active`, { plan });
  const activation = (plan) =>
    plan.active
      ? confirmed("Clear active", `“${plan.label}” is no longer marked as the plan in use.`, mark(null))
      : plan.state === "ready" &&
        confirmed("Mark active", `“${plan.label}” is marked as the plan in use.`, mark(plan.id));
  const planColumns = [
    ["Plan", (plan) => link(`#/plans/${plan.id}`, plan.label || "No label")],
    ["CT of", (plan) => stamp(plan.ct_scanned)],
    ["Received", (plan) => time(plan.received)],
    ["State", (plan) => [planBadges(plan), plan.reasons.map((reason) => h("small", reason))]],
    ["", activation, "tight"],
  ];
  const withdraw = (row) =>
    confirmed("Withdraw", `A change in the volume of ${row.structure} flags cases again.`, () =>
      send(`/expected/${row.id}`, {}, "DELETE"),
    );
  const expectedColumns = [
    ["Structure", (row) => row.structure],
    ["Accepted", (row) => change(row.volume_change)],
    ["Flags again beyond", (row) => change(row.flags_beyond)],
    ["By", (row) => `${row.by}, ${time(row.at)}`],
    ["", withdraw, "tight"],
  ];
  return h(
    "div.page",
    h("div.bar", h("h1", personName(patient.name)), h("span", patient.dicom_id)),
    card("Plans", table(planColumns, plans, "No plan has arrived for this patient.")),
    expected.length > 0 && card("Changes accepted for the course", table(expectedColumns, expected)),
    fractions.length > 0 &&
      card("By fraction, largest change first", notice(fractions.at(-1).case), trends(fractions)),
    card("Scans", table(FRACTION_COLUMNS, fractions.toReversed(), "No scan has been adapted yet.")),
  );
}

const FRACTION_COLUMNS = [
  ["Fraction", (row) => row.number],
  ["Scanned", (row) => stamp(row.scanned)],
  ["Case", (row) => caseLink(row.case)],
  ["State", (row) => [stateBadge(row.state), row.stale && badge("warn", "Stale")]],
  [
    "Flagged",
    (row) =>
      Object.keys(row.structures)
        .filter((name) => row.structures[name].flagged)
        .join(", ") || "–",
    "wide",
  ],
];

function trends(fractions) {
  // A rejected scan's figures are not to be believed, and would bend every line.
  const kept = fractions.filter((each) => each.state !== "rejected");
  const names = new Set(kept.flatMap((each) => Object.keys(each.structures)));
  const rows = [...names].map((name) => {
    const history = kept
      .filter((each) => each.structures[name]?.volume_cc != null)
      .map((each) => ({ ...each, ...each.structures[name] }));
    const last = history.at(-1);
    return {
      name,
      history,
      last,
      weight: Math.abs(last?.volume_change ?? 0) / (NOTABLE[last?.role] ?? NOTABLE.other),
    };
  });
  const x = {
    ticks: ticks([1, 2, fractions.at(-1).number], 7, 1),
    format: (number) => (number ? String(number) : ""),
  };
  const columns = [
    ["Structure", summary, "who"],
    [
      "Volume against the plan, by fraction",
      (row) => trend(row, x, (m) => m.volume_change, [-0.1, 0.1], change),
    ],
    [
      "Centroid shift, mm",
      (row) =>
        trend(
          row,
          x,
          (m) => length(m.shift_mm),
          [0, 4],
          (mm) => fixed(mm, 1),
        ),
    ],
    [
      "Dice bound, and its threshold (dashed)",
      (row) =>
        trend(
          row,
          x,
          (m) => m.dice_lower_bound,
          [0.8, 1],
          fixed,
          (m) => m.threshold,
        ),
    ],
  ];
  const sorted = rows.filter((row) => row.last).sort((a, b) => b.weight - a.weight);
  return h(
    "div.trends",
    table(columns, sorted),
    h(
      "p.notice",
      "▲ marks a flagged structure. Rejected scans are left out. Click a point to open its case.",
    ),
  );
}

const summary = ({ name, last, weight }) => [
  h("b", name),
  h("small", `${words(last.role)}, ${fixed(last.volume_cc, 1)} cc${last.partial ? " in view" : ""}`),
  weight >= 1 ? badge("warn", change(last.volume_change)) : change(last.volume_change),
];

function trend({ name, history }, x, valueOf, span, format, limitOf = () => null) {
  const points = (of) =>
    history.map((each) => ({
      x: each.number,
      y: of(each),
      flagged: each.flagged,
      href: `#/cases/${each.case}`,
      title: `Fraction ${each.number}, ${stamp(each.scanned)}: ${format(of(each))}`,
    }));
  const y = { ticks: ticks([...span, ...history.map(valueOf), ...history.map(limitOf)], 3), format };
  return chart({
    label: name,
    x,
    y,
    height: 100,
    series: [{ points: points(limitOf), kind: "dashed" }, { points: points(valueOf) }],
  });
}
