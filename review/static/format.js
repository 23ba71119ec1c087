// Figures, names and states in words. A figure that is missing shows as a dash.
import { h, link } from "./dom.js";

const orDash =
  (format) =>
  (value, ...rest) =>
    value == null ? "–" : format(value, ...rest);
const two = (number) => String(number).padStart(2, "0");

export const fixed = orDash((value, digits = 2) => value.toFixed(digits));
export const percent = orDash((share) => `${Math.round(100 * share)}%`);
export const length = (vector) => (vector ? Math.hypot(...vector) : null);

export const change = orDash((share) => {
  const points = Math.round(100 * share);
  return `${points > 0 ? "+" : points < 0 ? "−" : ""}${Math.abs(points)}%`;
});

export const direction = orDash((shift) =>
  shift
    .map((mm, axis) => `${Math.abs(mm).toFixed(1)} ${["LR", "PA", "SI"][axis][Number(mm < 0)]}`)
    .join(", "),
);

export const duration = orDash((seconds) => {
  const whole = Math.max(Math.round(seconds), 0);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${two(whole % 60)} s`;
  if (whole < 172800) return `${Math.floor(whole / 3600)} h ${two(Math.floor(whole / 60) % 60)} min`;
  return `${Math.floor(whole / 86400)} days`;
});

/** The server's UTC time, in the browser's zone. */
export function time(text, withSeconds = false) {
  const at = new Date(text);
  const clock = [at.getHours(), at.getMinutes(), ...(withSeconds ? [at.getSeconds()] : [])];
  return `${at.getFullYear()}-${two(at.getMonth() + 1)}-${two(at.getDate())} ${clock.map(two).join(":")}`;
}

/** As much of YYYYMMDDHHMM as a scan tells. */
export const stamp = (text) =>
  text ? text.replace(/^(\d{4})(\d\d)(\d\d)/, "$1-$2-$3").replace(/(?<=-\d\d)(\d\d)(\d\d)$/, " $1:$2") : "–";

export function personName(dicomName) {
  const [family, ...rest] = dicomName.split("^");
  return [family, rest.join(" ").trim()].filter(Boolean).join(", ") || "No name";
}

export const patientLink = (patient) => link(`#/patients/${patient.id}`, h("bdi", personName(patient.name)));
export const caseLink = (id) => id && link(`#/cases/${id}`, `Case ${id}`);

export const words = (name) => name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

export const RULES = {
  refine: "Refined",
  deform: "Deformed",
  rigid: "Rigid",
  rebuild: "Rebuilt",
  leave_out: "Left out",
};

export const STATES = {
  needs_review: "warn",
  waiting_for_plan: "warn",
  waiting_for_scan: "warn",
  failed: "bad",
  queued: "busy",
  running: "busy",
  passed: "good",
  approved: "good",
  released_for_editing: "good",
  rejected: "bad",
  superseded: "idle",
};
const DELIVERIES = {
  pending: ["busy", "Waiting to send"],
  sending: ["busy", "Sending"],
  sent: ["good", "Sent"],
  failed: ["bad", "Not delivered"],
  cancelled: ["idle", "Sending cancelled"],
  held: ["idle", "Not sent"],
  shadow: ["idle", "Shadow: not sent"],
};
const MARKS = { warn: "▲", bad: "✕", good: "✓", busy: "…", idle: "○" };

/** Each tone has a mark as well as a colour. */
export const badge = (tone, label) =>
  h(`span.badge.${tone}`, h("span", { "aria-hidden": "true" }, MARKS[tone]), label);
export const stateBadge = (state) => badge(STATES[state], words(state));
export const deliveryBadge = (delivery) => delivery && badge(...DELIVERIES[delivery]);

export const caseBadges = (row) => [
  stateBadge(row.state),
  deliveryBadge(row.delivery),
  row.stale_by && badge("warn", "Stale"),
];
