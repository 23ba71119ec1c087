// What is drawn over the scans: outlines, the field, the Jacobian and the expected error.
import { ERROR_SCALE, css, jacobianColours, shade } from "./colours.js";
import { paintVolume } from "./images.js";
import { AXES } from "./space.js";

export const ERROR_RANGE_MM = 3;
export const DASHES = { result: [12, 3, 2, 3], deform: [7, 4], rigid: [1.5, 4] };
const ARROW_PIXELS = 22;
const NEIGHBOURS = 4;

export function paintOverlays(pane, state) {
  const { overlay, scans, selected, structures } = state;
  if (overlay === "jacobian" && scans.jacobian) paintVolume(pane, scans.jacobian, jacobianColours());
  if (overlay === "field" && AXES.every((a) => scans[`field_${"xyz"[a]}`])) paintField(pane, scans);
  if (state.bare) return;
  const pathOf = (outline) => outline?.path(pane.plane, pane.position);
  for (const each of state.solo ? [] : structures) {
    if (each !== selected && !each.hidden) pane.stroke(pathOf(each.outlines[each.choice]), each.colour, 1.4);
  }
  if (!selected || selected.hidden) return;
  for (const [way, outline] of Object.entries(selected.outlines)) {
    if (state.compare && way !== selected.choice) pane.stroke(pathOf(outline), "#fff", 1.25, DASHES[way]);
  }
  const chosen = selected.outlines[selected.choice];
  // The predictor has seen the result's contour only.
  const doubts = overlay === "doubt" && selected.choice === "result" && selected.doubts;
  if (doubts && chosen) paintDoubts(pane, chosen, doubts);
  else pane.stroke(pathOf(chosen), selected.colour, 3);
}

/** Arrows end where tissue is today, and start where the rigidly aligned plan had it. */
function paintField(pane, scans) {
  const { plane, space } = pane;
  const path = new Path2D();
  for (let y = ARROW_PIXELS / 2; y < pane.height; y += ARROW_PIXELS) {
    for (let x = ARROW_PIXELS / 2; x < pane.width; x += ARROW_PIXELS) {
      const point = pane.pointAt(x, y);
      if (AXES.some((a) => point[a] < 0 || point[a] > space.size[a] - 1) || scans.cbct.at(point) < -650)
        continue;
      const moved = AXES.map((a) => scans[`field_${"xyz"[a]}`].at(point) / 100);
      const [dx, dy] = [plane.across, plane.down].map((axis) =>
        AXES.reduce((sum, a) => sum + moved[a] * space.directions[axis][a], 0),
      );
      const [u, v] = pane.inMm(point);
      const head = Math.min(4 / pane.scale / Math.hypot(dx, dy), 0.6);
      path.moveTo(u - dx, v - dy);
      path.lineTo(u, v);
      path.moveTo(u - head * (dx + dy / 2), v - head * (dy - dx / 2));
      path.lineTo(u, v);
      path.lineTo(u - head * (dx - dy / 2), v - head * (dy + dx / 2));
    }
  }
  pane.stroke(path, "#5ff", 1);
}

function paintDoubts(pane, outline, doubts) {
  const steps = Array.from({ length: 13 }, () => new Path2D());
  for (const line of outline.lines(pane.plane, pane.position)) {
    for (let i = 3; i < line.length; i += 3) {
      const [from, to] = [line.slice(i - 3, i), line.slice(i, i + 3)];
      const share = Math.min(expectedError(doubts, pane.space.toLps(to)) / ERROR_RANGE_MM, 1);
      const path = steps[Math.round(share * (steps.length - 1))];
      path.moveTo(...pane.inMm(from));
      path.lineTo(...pane.inMm(to));
    }
  }
  steps.forEach((path, step) => {
    const share = step / (steps.length - 1);
    pane.stroke(path, css(shade(ERROR_SCALE, share)), 2 + 2.5 * share);
  });
}

/** Weigh the nearest of the predictor's points, as `couchside adapt --explain` does. */
function expectedError(doubts, [x, y, z]) {
  const nearest = [];
  for (const row of doubts) {
    const square = (row[0] - x) ** 2 + (row[1] - y) ** 2 + (row[2] - z) ** 2;
    if (nearest.length === NEIGHBOURS && square >= nearest[NEIGHBOURS - 1][0]) continue;
    nearest.push([square, row[3]]);
    nearest.sort((a, b) => a[0] - b[0]).splice(NEIGHBOURS);
  }
  const weights = nearest.map(([square]) => 1 / (Math.sqrt(square) + 1) ** 2);
  return (
    weights.reduce((sum, weight, i) => sum + weight * nearest[i][1], 0) / weights.reduce((a, b) => a + b)
  );
}
