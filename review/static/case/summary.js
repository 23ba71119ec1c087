// What is said of the case as a whole: who, its state, warnings, and its record.
import { closeButton, openDialog } from "../dialog.js";
import { button, h, link, table } from "../dom.js";
import { caseBadges, caseLink, deliveryBadge, fixed, patientLink, percent, stamp, time } from "../format.js";
import { EVENT_COLUMNS } from "../pages/audit.js";
import { remedyButtons } from "../remedies.js";

const DECIDED = { approve: "Approved", edit: "Released for editing", reject: "Rejected" };

export const heading = (detail, reload) => [
  h("h1", patientLink(detail.patient)),
  h("b", detail.patient.dicom_id),
  h(
    "span.facts",
    [
      detail.birth_date && `born ${stamp(detail.birth_date)}`,
      detail.machine,
      stamp(detail.scanned),
      `case ${detail.id}`,
    ]
      .filter(Boolean)
      .join(" · "),
    detail.plan && [" · ", link(`#/plans/${detail.plan}`, detail.plan_label || "plan")],
  ),
  caseBadges(detail),
  h("span.spacer"),
  remedyButtons(detail, reload),
  button("Record", () => showRecord(detail)),
  detail.structures.length > 0 &&
    h("a.button", { href: `/api/cases/${detail.id}/report`, target: "_blank" }, "Report"),
];

/** The reasons that are about no one structure. */
export function generalReasons({ structures, reasons }) {
  const own = new Set(structures.flatMap((each) => each.reasons.map((reason) => `${each.name}: ${reason}.`)));
  return reasons.filter((reason) => !own.has(reason));
}

export function banners(detail) {
  const last = detail.decisions.at(-1);
  const banner = (tone, ...content) => h(`p.banner.${tone}`, content);
  const general = generalReasons(detail);
  return [
    detail.state === "superseded" &&
      banner("bad", "This result has been replaced. ", caseLink(detail.replaced_by)),
    detail.stale_by &&
      banner("warn", "Stale: this patient was scanned again later that day. ", caseLink(detail.stale_by)),
    general.length > 0 && banner(detail.state === "failed" ? "bad" : "warn", general.join(" ")),
    last &&
      banner(
        last.verdict === "reject" ? "bad" : "good",
        `${DECIDED[last.verdict]} by ${last.by}, ${time(last.at)}`,
        last.level != null && `, TG-132 level ${last.level}`,
        last.comment ? `: ${last.comment} ` : ". ",
        link("#/queue", "Back to the queue"),
      ),
  ];
}

function registrationFacts(figures) {
  const facts = {
    Kind: figures.kind + (figures.fell_back ? ", since deforming fitted worse" : ""),
    Rotation: `${fixed(figures.rotation_degrees, 1)}°`,
    "From the couch match": figures.from_start_mm == null ? "–" : `${fixed(figures.from_start_mm, 1)} mm`,
    Overlap: percent(figures.overlap),
    Similarity: `${fixed(figures.similarity)} (rigid ${fixed(figures.rigid_similarity)})`,
    "Deformation, 99th percentile": `${fixed(figures.displacement_mm, 1)} mm`,
    "Jacobian, plan/today": `${fixed(figures.jacobian_min)} to ${fixed(figures.jacobian_max)}`,
    "Inverse consistency": `${fixed(figures.inverse_consistency_mm)} mm`,
  };
  return h(
    "dl",
    Object.entries(facts).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );
}

const EXPORT_COLUMNS = [
  ["Destination", (row) => [row.destination, h("small", row.address)]],
  ["State", (row) => deliveryBadge(row.state), "tight"],
  ["Remark", (row) => row.remark, "wide"],
];

export const record = (detail) => [
  detail.registration && [h("h3", "Registration"), registrationFacts(detail.registration)],
  detail.exports.length > 0 && [h("h3", "Delivery"), table(EXPORT_COLUMNS, detail.exports)],
  h("h3", "History"),
  table(EVENT_COLUMNS, detail.events),
];

function showRecord(detail) {
  const file =
    detail.structures.length > 0 &&
    h("a.button", { href: `/api/cases/${detail.id}/rtstruct`, download: true }, "Download RTSTRUCT");
  const title = `Case ${detail.id}, revision ${detail.revision}`;
  openDialog(title, h("div.buttons.corner", file, closeButton("Close")), record(detail)).classList.add(
    "large",
  );
}
