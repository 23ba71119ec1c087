// The viewer works in the voxels of the displayed CBCT, whose axes run to left, posterior and superior.

export const PLANES = {
  axial: { across: 0, down: 1, normal: 2, flip: 1, sides: { left: "R", right: "L", top: "A", bottom: "P" } },
  coronal: {
    across: 0,
    down: 2,
    normal: 1,
    flip: -1,
    sides: { left: "R", right: "L", top: "S", bottom: "I" },
  },
  sagittal: {
    across: 1,
    down: 2,
    normal: 0,
    flip: -1,
    sides: { left: "A", right: "P", top: "S", bottom: "I" },
  },
};

export const AXES = [0, 1, 2];
export const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

const matrixOf = (rows) => new DOMMatrix([0, 1, 2, 3].flatMap((column) => rows.map((row) => row[column])));

const mapper =
  ({ m11, m12, m13, m21, m22, m23, m31, m32, m33, m41, m42, m43 }) =>
  ([x, y, z]) => [
    m11 * x + m21 * y + m31 * z + m41,
    m12 * x + m22 * y + m32 * z + m42,
    m13 * x + m23 * y + m33 * z + m43,
  ];

export class Space {
  constructor(layout) {
    const { size, affine } = layout.volumes.cbct;
    this.size = size;
    this.spacing = AXES.map((a) => Math.hypot(...AXES.map((row) => affine[row][a])));
    this.directions = AXES.map((a) => AXES.map((row) => affine[row][a] / this.spacing[a]));
    this.toLps = mapper(matrixOf(affine));
    this.toIndex = mapper(matrixOf(affine).inverse());
    this.sliceAxis = layout.slice_axis;
    this.reversed = layout.slices[0] > layout.slices.at(-1);
    // Where scrolling stops along each axis: on the scan's own slices, which can be uneven.
    this.stops = size.map((count) => Array.from({ length: count }, (_, i) => i));
    this.stops[this.sliceAxis] = [...layout.slices].sort((a, b) => a - b);
  }

  /** The number of the stop that is nearest to a position. */
  stopAt(axis, position) {
    const stops = this.stops[axis];
    const above = stops.findIndex((stop) => stop >= position);
    if (above <= 0) return above ? stops.length - 1 : 0;
    return position - stops[above - 1] < stops[above] - position ? above - 1 : above;
  }

  snap(point) {
    return AXES.map((axis) => this.stops[axis][this.stopAt(axis, point[axis])]);
  }

  /** Slices are numbered as in the report: from 0, along the scan's normal. */
  sliceNumber(position) {
    const stop = this.stopAt(this.sliceAxis, position);
    return this.reversed ? this.stops[this.sliceAxis].length - 1 - stop : stop;
  }

  tiltDegrees(axis) {
    return (Math.acos(Math.min(this.directions[axis][axis], 1)) * 180) / Math.PI;
  }
}
