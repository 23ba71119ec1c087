// Approve, release for editing, or reject the revision that is on the screen.
import { send } from "../api.js";
import { ask, confirmation } from "../dialog.js";
import { button, field, h, put, select } from "../dom.js";
import { whose } from "../remedies.js";
import { generalReasons } from "./summary.js";

export const VERDICTS = {
  approve: { key: "a", label: "Approve", act: "Approve and send", tone: "primary", levels: 3 },
  edit: { key: "e", label: "Release for editing", act: "Release for editing", tone: "primary", levels: 5 },
  reject: { key: "r", label: "Reject", act: "Reject", tone: "danger", levels: 5 },
};
const LEVELS = [
  "0: whole scan aligned",
  "1: locally aligned",
  "2: usable, with risk of deformation",
  "3: usable for diagnosis only",
  "4: alignment not acceptable",
];

const namesOf = (structures) => structures.map((each) => each.name).join(", ");
const isExpected = (structure) => structure.expected && structure.choice === "result";

function releaseSummary({ detail, structures, viewer }, verdict) {
  const present = structures.filter((each) => each.exported_as);
  const going = present.filter((each) => each.choice !== "leave_out");
  const unseen = going.filter((each) => each.flagged && !each.viewed);
  const expected = present.filter(isExpected);
  return [
    h(
      "p",
      `${going.length} of ${present.length} structures are released`,
      verdict === "edit" ? ", labelled as needing correction in the planning system." : ".",
    ),
    h(
      "ul",
      present
        .filter((each) => each.choice !== "result")
        .map((each) => h("li", h("b", each.name), `: ${each.labels[each.choice].toLowerCase()}`)),
      expected.length > 0 && h("li", `Change in volume accepted for the course: ${namesOf(expected)}`),
    ),
    generalReasons(detail).map((reason) => h("p.banner.warn", reason)),
    !viewer && h("p.banner.warn", "You have not seen this case's images."),
    viewer && unseen.length > 0 && h("p.banner.warn", `Flagged, and not yet looked at: ${namesOf(unseen)}`),
    detail.sent &&
      h("p.banner.warn", "Contours of this case have already been sent. Those stay in the planning system."),
    detail.stale_by && confirmation("confirm_stale"),
  ];
}

export function decide(review, verdict, done) {
  if (!review.verdicts.includes(verdict)) return;
  const { detail, structures } = review;
  const { label, act, tone, levels } = VERDICTS[verdict];
  const rejecting = verdict === "reject";
  const changed = rejecting ? [] : structures.filter((each) => each.exported_as && each.choice !== "result");
  const decision = {
    revision: detail.revision,
    verdict,
    choices: Object.fromEntries(changed.map((each) => [each.name, each.choice])),
    expected: rejecting ? [] : structures.filter(isExpected).map((each) => each.name),
  };
  const accuracy = [["", "Not stated"], ...LEVELS.slice(0, levels).map((text, level) => [level, text])];
  ask({
    title: label,
    label: act,
    tone,
    body: [
      whose(detail),
      !rejecting
        ? releaseSummary(review, verdict)
        : detail.sent
          ? confirmation("confirm_sent")
          : h("p", "No contours will be sent."),
      field("Registration accuracy (TG-132)", select({ name: "level" }, accuracy)),
      field(
        rejecting ? "Reason" : "Comment",
        h("input", {
          name: "comment",
          maxlength: 2000,
          autocomplete: "off",
          required: rejecting,
          autofocus: true,
        }),
      ),
    ],
    act: ({ comment, level }, confirmed) =>
      send(`/cases/${detail.id}/decision`, {
        ...decision,
        comment,
        level: level ? Number(level) : null,
        ...confirmed,
      }).then(done),
  });
}

export function verdictButtons(review, done) {
  const element = h("div.verdicts");
  const tones = { approve: "primary", reject: "danger" };
  const draw = () =>
    put(
      element,
      Object.entries(VERDICTS)
        .filter(([verdict]) => review.verdicts.includes(verdict))
        .map(([verdict, { label, key }]) =>
          button([label, h("kbd", key.toUpperCase())], () => decide(review, verdict, done), tones[verdict]),
        ),
    );
  review.addEventListener("outdated", draw);
  return draw();
}
