// What a person can do about a case that is held, failed, incomplete or undelivered.
import { get, may, send } from "./api.js";
import { ask, confirmation, openDialog, closeButton } from "./dialog.js";
import { button, field, h } from "./dom.js";
import { personName, stamp, time } from "./format.js";

export const whose = ({ id, patient, scanned }) =>
  h(
    "p.whose",
    h("b", personName(patient.name)),
    ` · ${patient.dicom_id} · case ${id} · scanned ${stamp(scanned)}`,
  );

const planChoice = (plan) =>
  h(
    "label.choice",
    h("input", { type: "radio", name: "plan", value: plan.id, required: true }),
    h(
      "span",
      h("b", plan.label || "No label"),
      h(
        "small",
        `${personName(plan.patient_name)} · CT of ${stamp(plan.ct_scanned)} · received ${time(plan.received)}`,
      ),
      plan.reasons.map((reason) => h("small.warn", reason)),
    ),
  );

async function plansFor(row) {
  const { plans } = await get(`/cases/${row.id}`);
  if (!plans.length)
    throw new Error("This patient has no plan yet. Export the planning CT and its structure set.");
  return plans.map(planChoice);
}

const REMEDIES = {
  choose: { label: "Choose a plan", body: plansFor, fields: ({ plan }) => ({ plan: Number(plan) }) },
  accept: {
    label: "Accept as complete",
    body: () =>
      h(
        "p",
        "The scan is adapted with the slices that have arrived. A slice that comes later replaces the result.",
      ),
  },
  retry: {
    label: "Retry",
    body: (row) =>
      h("p", row.state === "failed" ? "The scan is adapted again." : "The images are made again."),
  },
  resend: {
    label: "Resend",
    body: (row) => [
      h("p", "The same contours are sent again."),
      row.stale_by && confirmation("confirm_stale"),
    ],
  },
  dismiss: {
    label: "Dismiss",
    body: () => [
      h("p", "The case goes to the quiet list until its state changes."),
      field("Comment", h("input", { name: "comment", maxlength: 2000, autofocus: true })),
    ],
    fields: ({ comment }) => ({ comment }),
  },
};

async function apply(row, name, done) {
  const { label, body, fields } = REMEDIES[name];
  const act = (values, confirmed) =>
    send(`/cases/${row.id}/${name}`, { ...fields?.(values), ...confirmed }).then(done);
  try {
    ask({ title: label, label, body: [whose(row), await body(row)], act });
  } catch (error) {
    openDialog(label, h("p.banner.bad", error.message), h("div.buttons", closeButton("Close")));
  }
}

export const remedyButtons = (row, done) =>
  row.remedies
    .filter((name) => name in REMEDIES && may("reviewer"))
    .map((name) => button(REMEDIES[name].label, () => apply(row, name, done)));
