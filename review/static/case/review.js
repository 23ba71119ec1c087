import { may } from "../api.js";
import { RULES } from "../format.js";

const margin = (row) => (row.dice_lower_bound ?? 2) - (row.threshold ?? 0);
const rank = (row) =>
  row.flagged ? 0 : !row.exported_as ? 3 : ["organ", "target"].includes(row.role) ? 1 : 2;

function structureOf(row) {
  return {
    ...row,
    labels: { ...RULES, result: RULES[row.rule] },
    choice: row.kept,
    outlines: {},
    doubtful: [],
  };
}

/** One person's look at one revision of a case: the structures, most doubtful first, and the choices. */
export class Review extends EventTarget {
  viewer = null;
  outdated = false;

  constructor(detail) {
    super();
    this.detail = detail;
    this.structures = detail.structures
      .map(structureOf)
      .sort((a, b) => rank(a) - rank(b) || margin(a) - margin(b));
    this.selected = this.structures[0];
  }

  get verdicts() {
    return may("reviewer") && !this.outdated ? this.detail.verdicts : [];
  }

  get editable() {
    return this.verdicts.some((verdict) => verdict !== "reject");
  }

  /** The number of the slice that a point is on; by default, the one that is shown. */
  sliceOf(point = this.viewer.state.cursor) {
    return this.viewer.space.sliceNumber(point[this.viewer.space.sliceAxis]);
  }

  changed() {
    if (this.viewer) this.viewer.set({ selected: this.selected });
    else this.dispatchEvent(new Event("change"));
  }

  attach(viewer) {
    this.viewer = viewer;
    viewer.addEventListener("change", () => this.dispatchEvent(new Event("change")));
    viewer.addEventListener("draw", () => this.dispatchEvent(new Event("move")));
    this.select(this.selected);
  }

  /** Select a structure, and go to one of its doubtful slices. */
  select(structure, doubt = 0) {
    [this.selected, this.doubt] = [structure, doubt];
    const point = structure.doubtful[doubt] ?? Object.values(structure.outlines)[0]?.centre;
    if (point) this.viewer.reveal(point);
    Object.assign(structure, { hidden: false, viewed: Boolean(this.viewer) });
    this.changed();
  }

  step(by) {
    const { structures, selected } = this;
    this.select(structures.at((structures.indexOf(selected) + by) % structures.length));
  }

  nextDoubt() {
    this.select(this.selected, (this.doubt + 1) % this.selected.doubtful.length || 0);
  }

  /** A contour that cannot be seen cannot be chosen. */
  canChoose(way) {
    const { options, outlines } = this.selected;
    const settled = this.detail.view !== "pending";
    return (
      this.editable &&
      settled &&
      options.includes(way) &&
      (way in outlines || ["result", "leave_out"].includes(way))
    );
  }

  choose(asked) {
    const way = asked !== "leave_out" && asked === this.selected.rule ? "result" : asked;
    if (!this.canChoose(way)) return;
    this.selected.choice = way;
    this.changed();
  }
}
