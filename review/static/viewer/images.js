// Paint the CBCT and the planning CT on a pane.

const CHECKER_MM = 30;
const SPYGLASS_PIXELS = 90;
const scratch = new OffscreenCanvas(1, 1);

export function paintVolume(pane, volume, colours) {
  const { across, down } = pane.plane;
  const values = volume.slice(pane.plane, pane.position);
  const image = new ImageData(volume.size[across], volume.size[down]);
  const pixels = new Uint32Array(image.data.buffer);
  for (let i = 0; i < values.length; i++) pixels[i] = colours[values[i] & 0xffff];
  [scratch.width, scratch.height] = [image.width, image.height];
  scratch.getContext("2d").putImageData(image, 0, 0);
  const { spacing } = pane.space;
  const corner = [across, down].map((a) => (volume.start[a] - volume.step[a] / 2) * spacing[a]);
  const extent = [across, down].map((a) => volume.size[a] * volume.step[a] * spacing[a]);
  pane.context.drawImage(scratch, ...corner, ...extent);
}

export function paintScans(pane, { scans, fusion, mix, greys, registration }) {
  const { context } = pane;
  const plan = fusion !== "cbct" && scans[`plan_${registration}`];
  if (fusion !== "plan") paintVolume(pane, scans.cbct, greys);
  if (!plan || (fusion === "spyglass" && !pane.pointer)) return;
  const opening = fusion === "checker" ? checkers(pane) : fusion === "spyglass" && spyglass(pane);
  context.save();
  if (opening) context.clip(opening);
  if (fusion === "blend") context.globalAlpha = mix;
  paintVolume(pane, plan, greys);
  context.restore();
  if (fusion === "spyglass") pane.stroke(opening, "#fff", 1);
}

function checkers({ plane, space }) {
  const [columns, rows] = [plane.across, plane.down].map(
    (a) => (space.size[a] * space.spacing[a]) / CHECKER_MM,
  );
  const path = new Path2D();
  for (let row = 0; row < rows; row++) {
    for (let column = row % 2; column < columns; column += 2) {
      path.rect(column * CHECKER_MM, row * CHECKER_MM, CHECKER_MM, CHECKER_MM);
    }
  }
  return path;
}

function spyglass(pane) {
  const path = new Path2D();
  path.arc(...pane.inMm(pane.pointer), SPYGLASS_PIXELS / pane.scale, 0, 2 * Math.PI);
  return path;
}
