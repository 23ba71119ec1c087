// The list beside the viewer. The selected structure opens to show its figures and choices.
import { button, h, put } from "../dom.js";
import { change, direction, fixed, length, percent, words } from "../format.js";

export const WAYS = ["result", "deform", "rigid", "leave_out"];
const HEADINGS = ["", "Structure", "Dice", "Bound", "Limit", "Volume", "Shift"];
const HINTS = [
  "",
  "",
  "Predicted Dice",
  "Lower bound on the Dice",
  "The threshold for the bound",
  "Change from the plan",
  "Centroid shift, mm",
];
const LOW_SCORE = "Its Dice may be below the limit";

const sentence = (text) => text[0].toUpperCase() + text.slice(1);

export function structureList(review) {
  const list = h("ul");
  let [drawn, followed] = [null, null];
  const draw = () => {
    const { structures, selected, editable, viewer } = review;
    const states = structures.map((each) => [each.choice, each.hidden, Object.keys(each.outlines)]);
    const fingerprint = JSON.stringify([selected.name, editable, Boolean(viewer), states]);
    if (fingerprint === drawn) return;
    const focus = list.contains(document.activeElement) && document.activeElement.dataset.key;
    put(
      list,
      structures.map((each) => item(review, each)),
    );
    if (focus) [...list.querySelectorAll("[data-key]")].find((each) => each.dataset.key === focus)?.focus();
    if (selected !== followed) list.querySelector(".selected").scrollIntoView({ block: "nearest" });
    [drawn, followed] = [fingerprint, selected];
  };
  review.addEventListener("change", draw);
  review.addEventListener("move", () => {
    for (const each of list.querySelectorAll(".slice"))
      each.ariaPressed = Number(each.textContent) === review.sliceOf();
  });
  draw();
  return h(
    "div.structures",
    h(
      "div.row.headings",
      HEADINGS.map((text, i) => h("span", { title: HINTS[i] }, text)),
    ),
    list,
  );
}

function item(review, structure) {
  const { name, choice, flagged, failed_checks: failed } = structure;
  const selected = structure === review.selected;
  // The scores are the result's, and say nothing of another contour.
  const figure = (text, check) =>
    h(`span.${choice !== "result" ? "void" : failed.includes(check) ? "failed" : ""}`, text);
  const eye = h("input", {
    type: "checkbox",
    checked: !structure.hidden,
    "aria-label": `Show ${name}`,
    "data-key": `eye ${name}`,
    css: { "accent-color": structure.colour ?? "grey" },
    onclick(event) {
      event.stopPropagation();
      structure.hidden = !structure.hidden;
      review.changed();
    },
  });
  return h(
    `li.${selected ? "selected" : ""}.${structure.exported_as ? "" : "absent"}`,
    { "data-name": name },
    h(
      "div.row",
      { onclick: () => review.select(structure) },
      structure.exported_as ? eye : h("span"),
      h(
        "button.name",
        { title: name, "aria-expanded": String(selected), "data-key": `name ${name}` },
        flagged && h("b.warn", { title: "Flagged" }, "▲ "),
        name,
      ),
      figure(fixed(structure.predicted_dice)),
      figure(fixed(structure.dice_lower_bound), "score"),
      figure(fixed(structure.threshold)),
      figure(change(structure.volume_change), "volume"),
      figure(fixed(length(structure.shift_mm), 1)),
    ),
    structure.exported_as &&
      choice !== "result" &&
      h(
        "p.chosen",
        choice === "leave_out" ? "Left out" : `${structure.labels[choice]} contour, which has no score`,
      ),
    structure.reasons.map((reason, i) =>
      h("p.warn", failed[i] === "score" && !selected ? LOW_SCORE : sentence(reason)),
    ),
    selected && details(review, structure),
  );
}

function details(review, structure) {
  const { name, exported_as: sentAs, options, doubtful } = structure;
  const facts = [
    `${words(structure.role)}, ${structure.labels.result.toLowerCase()}`,
    structure.volume_cc != null &&
      `${fixed(structure.volume_cc, 1)} cc (plan ${fixed(structure.plan_volume_cc, 1)})`,
    structure.partial && `${percent(Math.floor(100 * structure.seen) / 100)} in view`,
    sentAs && sentAs !== name && `sent as ${sentAs}`,
    ...structure.notes,
  ];
  const slice = (point, i) =>
    button(review.sliceOf(point), () => review.select(structure, i), "slice", { "data-key": `slice ${i}` });
  const option = (way) =>
    button(
      [way === "leave_out" ? "Leave out" : structure.labels[way], h("kbd", WAYS.indexOf(way) + 1)],
      () => review.choose(way),
      "",
      {
        "aria-pressed": String(way === structure.choice),
        "data-key": way,
        disabled: !review.canChoose(way),
      },
    );
  const onchange = ({ target }) => (structure.expected = target.checked);
  return h(
    "div.details",
    h(
      "p",
      facts.filter(Boolean).join(" · "),
      structure.shift_mm && [h("br"), `Shift in mm: ${direction(structure.shift_mm)}`],
    ),
    doubtful.length > 0 &&
      h("div.bar", "Doubtful slices", h("div.segments", doubtful.map(slice)), h("kbd", "D")),
    review.editable && sentAs && h("div.segments.options", options.map(option)),
    review.editable &&
      structure.can_expect &&
      structure.choice === "result" &&
      h(
        "label.choice",
        h("input", { type: "checkbox", checked: structure.expected, onchange }),
        `Expect ${change(structure.volume_change)} for the course; flag a larger change`,
      ),
  );
}
