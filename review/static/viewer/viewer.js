import { h } from "../dom.js";
import { greys } from "./colours.js";
import { Pane } from "./pane.js";
import { followPointer } from "./pointer.js";
import { AXES, PLANES, clamp } from "./space.js";

export const WINDOWS = {
  "Soft tissue": { level: 40, width: 500 },
  Wide: { level: 100, width: 1200 },
  Bone: { level: 450, width: 1800 },
  Lung: { level: -600, width: 1500 },
  Brain: { level: 40, width: 120 },
};

/** Three linked planes. Fires "change" when a setting does, and "draw" after each frame. */
export class Viewer extends EventTarget {
  #frame = 0;

  /** Each structure has a name, a colour, `outlines` by the way that they were made, and its `choice`. */
  constructor(space, scans, structures, signal) {
    super();
    const middle = space.size.map((count) => (count - 1) / 2);
    this.space = space;
    this.state = {
      scans,
      structures,
      selected: null,
      cursor: space.snap(middle),
      centre: middle,
      zoom: 1,
      fusion: "cbct",
      mix: 0.5,
      registration: "deform",
      overlay: "none",
      compare: false,
      solo: false,
      bare: false,
    };
    this.panes = Object.keys(PLANES).map((name) => new Pane(name, space, this.state));
    this.active = this.panes[0];
    this.element = h(
      "div.panes",
      this.panes.map((pane) => pane.element),
    );
    const resizes = new ResizeObserver(() => {
      for (const pane of this.panes) pane.measure();
      this.#draw();
    });
    for (const pane of this.panes) {
      followPointer(this, pane);
      resizes.observe(pane.element);
    }
    signal.addEventListener("abort", () => resizes.disconnect());
    this.setWindow(WINDOWS["Soft tissue"]);
  }

  set(changes = {}) {
    Object.assign(this.state, changes);
    for (const pane of this.panes) pane.stale = true;
    this.element.classList.toggle("bare", this.state.bare);
    this.dispatchEvent(new Event("change"));
    this.#drawSoon();
  }

  #drawSoon() {
    this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    this.#frame = 0;
    const shown = this.panes.filter((pane) => pane.width && pane.height);
    for (const pane of shown) pane.draw();
    if (shown.length) this.dispatchEvent(new Event("draw"));
  }

  setWindow(window) {
    this.set({ window, greys: greys(window) });
  }

  moveTo(point) {
    this.state.cursor = this.space.snap(point);
    this.#drawSoon();
  }

  /** Move to a point, and pan if it would be out of sight. */
  reveal(point) {
    this.moveTo(point);
    if (this.panes.some((pane) => pane.width && !pane.shows(point))) this.set({ centre: [...point] });
  }

  scroll({ plane: { normal } }, steps) {
    const [stops, point] = [this.space.stops[normal], [...this.state.cursor]];
    point[normal] = stops[clamp(this.space.stopAt(normal, point[normal]) + steps, 0, stops.length - 1)];
    this.moveTo(point);
  }

  hover(pane, mouse) {
    pane.mouse = mouse;
    this.active = mouse ? pane : (this.large ?? this.panes[0]);
    pane.stale ||= this.state.fusion === "spyglass";
    this.#drawSoon();
  }

  pan(from, to) {
    this.set({ centre: this.state.centre.map((value, a) => value + to[a] - from[a]) });
  }

  zoomBy(factor, about = this.state.cursor) {
    const { zoom: before, centre } = this.state;
    const zoom = clamp(before * factor, 0.5, 16);
    this.set({ zoom, centre: AXES.map((a) => about[a] + ((centre[a] - about[a]) * before) / zoom) });
  }

  /** Fill the panes with an outline and its surroundings, or else with the whole scan. */
  fit(outline) {
    const { size, spacing } = this.space;
    if (!outline) return this.set({ zoom: 1, centre: size.map((count) => (count - 1) / 2) });
    const zooms = AXES.map((a) => size[a] / (outline.high[a] - outline.low[a] + 40 / spacing[a]));
    this.set({ zoom: Math.max(Math.min(...zooms), 1), centre: outline.centre });
  }

  maximise(pane) {
    this.large = this.large ? null : pane;
    for (const each of this.panes) each.element.hidden = Boolean(this.large) && each !== pane;
    this.element.classList.toggle("single", Boolean(this.large));
  }
}
