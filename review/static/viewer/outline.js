import { AXES } from "./space.js";

/** One structure's polygons, as they stand in an RTSTRUCT, and their path on any plane. */
export class Outline {
  #paths = new Map();
  #slices = new Map();

  /** Each loop is x0, y0, z0, x1, ... in LPS mm, and is moved in place. A loop of one point is a marker. */
  constructor(loops, space) {
    this.space = space;
    this.markers = [];
    this.low = [Infinity, Infinity, Infinity];
    this.high = [-Infinity, -Infinity, -Infinity];
    for (const loop of loops) this.#add(loop);
  }

  #add(loop) {
    const { space, low, high } = this;
    for (let i = 0; i < loop.length; i += 3) {
      const point = space.toIndex([loop[i], loop[i + 1], loop[i + 2]]);
      for (let a = 0; a < 3; a++) {
        loop[i + a] = point[a];
        if (point[a] < low[a]) low[a] = point[a];
        if (point[a] > high[a]) high[a] = point[a];
      }
    }
    if (loop.length === 3) return this.markers.push(loop);
    const slice = space.stopAt(space.sliceAxis, loop[space.sliceAxis]);
    if (!this.#slices.has(slice)) this.#slices.set(slice, []);
    this.#slices.get(slice).push(loop);
  }

  get centre() {
    return AXES.map((a) => (this.low[a] + this.high[a]) / 2);
  }

  /** Return the lines on a plane, each as x0, y0, z0, x1, ... */
  lines({ normal }, position) {
    const { sliceAxis } = this.space;
    if (normal !== sliceAxis) return this.#cut(normal, position);
    const loops = this.#slices.get(this.space.stopAt(sliceAxis, position)) ?? [];
    return loops.map((loop) => [...loop, loop[0], loop[1], loop[2]]);
  }

  /** Return the lines as a path in mm along the plane's axes, or null if there are none. */
  path(plane, position) {
    if (position < this.low[plane.normal] - 1 || position > this.high[plane.normal] + 1) return null;
    const key = `${plane.normal} ${position}`;
    if (!this.#paths.has(key)) this.#paths.set(key, this.#trace(plane, position));
    return this.#paths.get(key);
  }

  #trace(plane, position) {
    const { across, down, normal } = plane;
    const [wide, tall] = [this.space.spacing[across], this.space.spacing[down]];
    const path = new Path2D();
    for (const line of this.lines(plane, position)) {
      path.moveTo(line[across] * wide, line[down] * tall);
      for (let i = 3; i < line.length; i += 3) path.lineTo(line[i + across] * wide, line[i + down] * tall);
    }
    for (const marker of this.markers.filter((point) => Math.abs(point[normal] - position) <= 0.5)) {
      path.rect(marker[across] * wide - 1.5, marker[down] * tall - 1.5, 3, 3);
    }
    return path;
  }

  /** Each slice is a slab. Its crossings are exact, and lean towards the next slice's where they pair up. */
  #cut(normal, position) {
    const { sliceAxis, stops } = this.space;
    const [along, heights] = [3 - normal - sliceAxis, stops[sliceAxis]];
    const spans = new Map(
      [...this.#slices].map(([k, loops]) => [k, crossings(loops, normal, position, along)]),
    );
    const point = (x, height) => AXES.map((a) => (a === along ? x : a === normal ? position : height));
    const lines = [];
    for (const [k, own] of spans) {
      for (const way of [-1, 1]) {
        const others = spans.get(k + way) ?? [];
        const edge = (heights[k] + (heights[k + way] ?? 2 * heights[k] - heights[k - way])) / 2;
        for (const span of own) {
          const met = overlapping(others, span);
          const paired = met.length === 1 && overlapping(own, met[0]).length === 1;
          span.forEach((x, end) => {
            lines.push([...point(x, heights[k]), ...point(paired ? (x + met[0][end]) / 2 : x, edge)]);
          });
          if (paired) continue;
          for (const [from, to] of uncovered(span, met))
            lines.push([...point(from, edge), ...point(to, edge)]);
        }
      }
    }
    return joined(lines, along, sliceAxis);
  }
}

/** Chain segments that share their ends, or a dash pattern would start afresh on each. */
function joined(segments, along, up) {
  const keyOf = (points, at) => points[at + along] + 8192 * points[at + up];
  const ends = new Map();
  for (const segment of segments) {
    for (const key of [keyOf(segment, 0), keyOf(segment, 3)])
      ends.get(key)?.push(segment) ?? ends.set(key, [segment]);
  }
  const [unused, lines] = [new Set(segments), []];
  for (const first of unused) {
    const line = first.slice(0, 3);
    for (
      let next = first, key = keyOf(first, 0);
      next;
      next = ends.get(key).find((each) => unused.has(each))
    ) {
      const far = keyOf(next, 0) === key ? 3 : 0;
      line.push(next[far], next[far + 1], next[far + 2]);
      key = keyOf(next, far);
      unused.delete(next);
    }
    lines.push(line);
  }
  return lines;
}

/** Return the [from, to] stretches of a line that lie inside loops, filled even-odd. */
function crossings(loops, normal, position, along) {
  const found = [];
  for (const loop of loops) {
    for (let i = 0, j = loop.length - 3; i < loop.length; j = i, i += 3) {
      const a = loop[j + normal] - position;
      const b = loop[i + normal] - position;
      if (a < 0 !== b < 0) found.push(loop[j + along] + ((loop[i + along] - loop[j + along]) * a) / (a - b));
    }
  }
  found.sort((a, b) => a - b);
  return found.flatMap((x, i) => (i % 2 ? [[found[i - 1], x]] : []));
}

const overlapping = (spans, [from, to]) => spans.filter((span) => span[0] < to && span[1] > from);

function uncovered([from, to], covers) {
  const ends = [from, ...covers.flat(), to];
  return ends.flatMap((x, i) => (i % 2 && x > ends[i - 1] ? [[ends[i - 1], x]] : []));
}
