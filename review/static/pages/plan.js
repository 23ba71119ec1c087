import { get } from "../api.js";
import { card, h, table } from "../dom.js";
import { badge, fixed, patientLink, stamp, time, words } from "../format.js";

const RULES = {
  refine: "Deform, then refine",
  deform: "Deform",
  rigid: "Move rigidly",
  rebuild: "Rebuild from its parent",
  leave_out: "Leave out",
};
const TONES = { ready: "good", waiting_for_ct: "warn", unusable: "bad", superseded: "idle" };

export const planBadges = (plan) => [
  badge(TONES[plan.state], words(plan.state)),
  plan.active && badge("good", "Active"),
];

const COLUMNS = [
  ["Structure", (row) => [h("i.swatch", { css: { color: `rgb(${row.colour})` } }), row.name]],
  ["Type", (row) => row.roi_type || "–"],
  [
    "Read as",
    (row) =>
      row.recognised ? [words(row.role), row.organ && `: ${row.organ}`] : badge("warn", "Not recognised"),
  ],
  ["Rule", (row) => RULES[row.rule]],
  ["Parent", (row) => row.parent ?? "–"],
  [
    "Dice threshold",
    (row) => (row.rule === "leave_out" ? "–" : row.threshold == null ? "By size" : fixed(row.threshold)),
  ],
  ["Notes", (row) => [row.empty && "empty", ...row.notes].filter(Boolean).join("; ")],
];

export async function planPage({ id }) {
  const plan = await get(`/plans/${id}`);
  const unknown = plan.structures.filter((row) => !row.recognised);
  return h(
    "div.page",
    h(
      "div.bar",
      h("h1", plan.label ? `Structure set “${plan.label}”` : "Structure set with no label"),
      planBadges(plan),
    ),
    h(
      "p.whose",
      patientLink(plan.patient),
      ` · ${plan.patient.dicom_id} · CT of ${stamp(plan.ct_scanned)} · received ${time(plan.received)}`,
    ),
    plan.reasons.map((reason) => h("p.banner.warn", reason)),
    unknown.length > 0 &&
      card(
        `Names that were not recognised: ${unknown.length}`,
        h(
          "p.bar",
          unknown.map((row) => badge("warn", row.name)),
        ),
        h(
          "p",
          "These are deformed and scored, but never refined, and cannot flag a case. If one is an organ at risk or a target, rename it in the planning system or add it to the clinic's rules.",
        ),
      ),
    plan.structures.length > 0 && !unknown.length && h("p", badge("good", "Every name was recognised")),
    table(COLUMNS, plan.structures, "This plan has no structures that could be read."),
  );
}
