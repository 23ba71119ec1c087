import { address, get } from "../api.js";
import { chart, ticks } from "../chart.js";
import { card, h, select, table, tile } from "../dom.js";
import { duration, fixed, percent } from "../format.js";
import { notice } from "../notice.js";

const DAY_MS = 86_400_000;
const PERIODS = ["7", "30", "90", "365"].map((days) => [days, `Last ${days} days`]);
const seconds = (value) => (value == null ? "–" : `${fixed(value, 1)} s`);

const MACHINE_COLUMNS = [
  ["Machine", (row) => row.machine],
  ["Cases", (row) => row.cases, "number"],
  ["Flagged", (row) => percent(row.flag_rate), "number"],
  ["Latency, median", (row) => seconds(row.median_seconds), "number"],
  ["95th percentile", (row) => seconds(row.p95_seconds), "number"],
  ["Review, median", (row) => duration(row.median_review_seconds), "number"],
  ["Mean predicted Dice", (row) => fixed(row.mean_dice, 3), "number"],
];

export async function departmentPage({ query: { days = "90", machine = "" } }) {
  const figures = await get("/department", { days });
  const own = figures.machines.find((each) => each.machine === machine);
  const [total, daily] = [own ?? figures.total, (own ?? figures).days];
  const machines = [["", "All machines"], ...figures.machines.map((each) => [each.machine, each.machine])];
  const filters = h(
    "form.bar",
    { onchange: () => (location.hash = address("#/department", Object.fromEntries(new FormData(filters)))) },
    select({ name: "machine", "aria-label": "Machine" }, machines, machine),
    select({ name: "days", "aria-label": "Period" }, PERIODS, days),
  );
  return h(
    "div.page",
    h("div.bar", h("h1", "Department"), h("span.spacer"), filters),
    notice(),
    h(
      "div.tiles",
      tile("Cases", total.cases),
      tile("Flagged", percent(total.flag_rate), `${total.flagged} of ${total.cases}`),
      tile(
        "Scan to result, median",
        seconds(total.median_seconds),
        `95th percentile ${seconds(total.p95_seconds)}`,
      ),
      tile("Flag to decision, median", duration(total.median_review_seconds)),
      tile("Mean predicted Dice", fixed(total.mean_dice, 3), "organs and targets"),
    ),
    total.cases > 0 &&
      h(
        "div.columns",
        byDay("Flag rate", daily, ["flag_rate"], [0, 0.2], percent),
        byDay(
          "Latency: median, and 95th percentile (dashed)",
          daily,
          ["median_seconds", "p95_seconds"],
          [0, 5],
          seconds,
        ),
        byDay("Score drift: mean predicted Dice", daily, ["mean_dice"], [0.85, 0.95], fixed),
      ),
    card("By machine", table(MACHINE_COLUMNS, figures.machines, "No scan was adapted in this period.")),
  );
}

function byDay(label, days, names, span, format) {
  const series = names.map((name, i) => ({
    kind: i ? "dashed" : "line",
    points: days.map((each) => ({
      x: Date.parse(each.day) / DAY_MS,
      y: each[name],
      title: `${each.day}: ${format(each[name])} (cases: ${each.cases})`,
    })),
  }));
  const dates = series[0].points.map((point) => point.x);
  const x = {
    ticks: ticks([...dates, Math.max(...dates) - 4], 5, 1),
    format: (day) => new Date(day * DAY_MS).toISOString().slice(5, 10),
  };
  const y = {
    ticks: ticks([...span, ...series.flatMap(({ points }) => points.map((point) => point.y))]),
    format,
  };
  return card(label, chart({ label, x, y, series, height: 220 }));
}
