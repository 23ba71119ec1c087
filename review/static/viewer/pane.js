import { h } from "../dom.js";
import { paintScans } from "./images.js";
import { paintOverlays } from "./overlays.js";
import { PLANES } from "./space.js";

const RULERS_MM = [100, 50, 20, 10, 5, 2, 1];

/** One plane. Its canvas is painted in mm; the crosshair and labels are elements, which move for free. */
export class Pane {
  /** Where the mouse is, in pixels. */
  mouse = null;
  stale = true;

  constructor(name, space, state) {
    Object.assign(this, { name, space, state, plane: PLANES[name] });
    this.canvas = h("canvas", { role: "img", "aria-label": `The ${name} plane` });
    this.context = this.canvas.getContext("2d", { alpha: false });
    this.crosshair = [h("i.hair.upright"), h("i.hair.level")];
    [this.caption, this.ruler] = [h("span.caption"), h("span.ruler")];
    const sides = Object.entries(this.plane.sides).map(([side, letter]) => h(`b.side.${side}`, letter));
    this.element = h(`div.pane.${name}`, this.canvas, this.crosshair, sides, this.caption, this.ruler);
  }

  get position() {
    return this.state.cursor[this.plane.normal];
  }

  get pointer() {
    return this.mouse && this.pointAt(...this.mouse);
  }

  /** Pixels per mm. */
  get scale() {
    const [wide, tall] = this.inMm(this.space.size);
    return this.state.zoom * Math.min(this.width / wide, this.height / tall);
  }

  inMm(point) {
    return [this.plane.across, this.plane.down].map((axis) => point[axis] * this.space.spacing[axis]);
  }

  pixelOf(point) {
    const [[u, v], [u0, v0]] = [this.inMm(point), this.inMm(this.state.centre)];
    return [
      this.width / 2 + (u - u0) * this.scale,
      this.height / 2 + (v - v0) * this.scale * this.plane.flip,
    ];
  }

  pointAt(x, y) {
    const [{ across, down, flip }, { centre, cursor }] = [this.plane, this.state];
    const point = [...cursor];
    point[across] = centre[across] + (x - this.width / 2) / this.scale / this.space.spacing[across];
    point[down] = centre[down] + (flip * (y - this.height / 2)) / this.scale / this.space.spacing[down];
    return point;
  }

  shows(point) {
    const [x, y] = this.pixelOf(point);
    return x >= 0 && y >= 0 && x <= this.width && y <= this.height;
  }

  measure() {
    [this.width, this.height] = [this.element.clientWidth, this.element.clientHeight];
    this.stale = true;
  }

  stroke(path, colour, pixels, dashes = []) {
    if (!path) return;
    const { context, scale } = this;
    context.strokeStyle = colour;
    context.lineWidth = pixels / scale;
    context.setLineDash(dashes.map((length) => length / scale));
    context.stroke(path);
  }

  draw() {
    if (this.stale || this.painted !== this.position) this.#paint();
    const [x, y] = this.pixelOf(this.state.cursor);
    for (const hair of this.crosshair) hair.style.translate = `${Math.round(x)}px ${Math.round(y)}px`;
  }

  #paint() {
    const { canvas, context, scale } = this;
    const [width, height] = [this.width, this.height].map((side) => Math.round(side * devicePixelRatio));
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    context.resetTransform();
    context.fillRect(0, 0, width, height);
    context.scale(width / this.width, height / this.height);
    context.transform(scale, 0, 0, scale * this.plane.flip, ...this.pixelOf([0, 0, 0]));
    context.lineCap = "round";
    context.lineJoin = "bevel";
    paintScans(this, this.state);
    paintOverlays(this, this.state);
    this.#label();
    [this.stale, this.painted] = [false, this.position];
  }

  #label() {
    const { space, position, scale } = this;
    const { normal } = this.plane;
    const middle = space.size.map((count, axis) => (axis === normal ? position : (count - 1) / 2));
    const tilt = space.tiltDegrees(normal);
    const parts = [
      this.name[0].toUpperCase() + this.name.slice(1),
      normal === space.sliceAxis && `slice ${space.sliceNumber(position)}`,
      `${"xyz"[normal]} ${space.toLps(middle)[normal].toFixed(1)} mm`,
      tilt >= 0.5 && `tilted ${tilt.toFixed(1)}°`,
    ];
    this.caption.textContent = parts.filter(Boolean).join(" · ");
    const mm = RULERS_MM.find((length) => length * scale < this.width / 4) ?? 1;
    this.ruler.textContent = `${mm} mm`;
    this.ruler.style.width = `${mm * scale}px`;
  }
}
