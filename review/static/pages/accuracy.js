// True against predicted Dice, from the contours that came back from the planning system.
import { get, may } from "../api.js";
import { chart, ticks } from "../chart.js";
import { card, h, link, table, tile } from "../dom.js";
import { badge, caseLink, fixed, patientLink, percent, stamp } from "../format.js";
import { notice } from "../notice.js";

const WORST = 50;
const mean = (values) =>
  values.length ? values.reduce((sum, value) => sum + value, 0) / values.length : null;
const belowBound = (row) => row.true_dice < row.dice_lower_bound;
const missed = (row) => row.true_dice < row.threshold && row.dice_lower_bound >= row.threshold;

const COLUMNS = [
  ["Structure", (row) => [h("b", row.structure), h("small", patientLink(row.patient))]],
  ["Scan", (row) => [caseLink(row.case), h("small", stamp(row.scanned))]],
  ["True", (row) => fixed(row.true_dice), "number"],
  ["Predicted", (row) => fixed(row.predicted_dice), "number"],
  ["Bound", (row) => fixed(row.dice_lower_bound), "number"],
  [
    "",
    (row) =>
      missed(row) ? badge("bad", "Score missed it") : belowBound(row) && badge("warn", "Below bound"),
    "tight",
  ],
];

export async function accuracyPage({ query }) {
  const returned = (await get("/corrections")).filter((row) => row.predicted_dice != null);
  const rows = query.all ? returned : returned.filter((row) => row.edited);
  const unedited = returned.filter((row) => !row.edited).length;
  const worst = rows.toSorted((a, b) => a.true_dice - a.predicted_dice - (b.true_dice - b.predicted_dice));
  return h(
    "div.page",
    h(
      "div.bar",
      h("h1", "True against predicted Dice"),
      h("span.spacer"),
      unedited > 0 &&
        link(
          query.all ? "#/accuracy" : "#/accuracy?all=1",
          `${query.all ? "Leave out" : "Include"} ${unedited} that came back unedited`,
        ),
      may("admin") &&
        returned.length > 0 &&
        h("a.button", { href: "/api/corrections.zip", download: true }, "Export for training"),
    ),
    notice(),
    rows.length
      ? [
          tiles(rows),
          h(
            "div.columns",
            card("Each contour; ▲ is below its bound", scatter(rows)),
            card("Most overrated first", table(COLUMNS, worst.slice(0, WORST))),
          ),
        ]
      : h(
          "p.empty",
          "No corrected contours have come back yet. Export a corrected structure set, drawn on the CBCT, from the planning system to Couchside.",
        ),
  );
}

const tiles = (rows) =>
  h(
    "div.tiles",
    tile("Contours", rows.length, `cases: ${new Set(rows.map((row) => row.case)).size}`),
    tile(
      "Mean absolute error",
      fixed(mean(rows.map((row) => Math.abs(row.true_dice - row.predicted_dice))), 3),
    ),
    tile("At or above their bound", percent(mean(rows.map((row) => Number(!belowBound(row)))))),
    tile("Missed by the score", rows.filter(missed).length, "true Dice under a threshold that the bound met"),
  );

function scatter(rows) {
  const axis = {
    ticks: ticks([0.7, 1, ...rows.flatMap((row) => [row.true_dice, row.predicted_dice])], 6),
    format: fixed,
  };
  const points = rows.map((row) => ({
    x: row.predicted_dice,
    y: row.true_dice,
    flagged: belowBound(row),
    href: `#/cases/${row.case}`,
    title: `${row.structure}, case ${row.case}: true ${fixed(row.true_dice)}, predicted ${fixed(row.predicted_dice)}`,
  }));
  return chart({
    label: "True against predicted Dice",
    x: { ...axis, title: "Predicted Dice" },
    y: { ...axis, title: "True Dice" },
    series: [
      { kind: "dashed", points: axis.ticks.map((tick) => ({ x: tick, y: tick })) },
      { kind: "dots", points },
    ],
    width: 560,
    height: 420,
  });
}
