// Fetch what the viewer shows of a case: first what the first image needs, and then the rest.
import { request } from "../api.js";
import { Outline } from "../viewer/outline.js";
import { Space } from "../viewer/space.js";
import { Volume, readVoxels, unzip } from "../viewer/volume.js";

const part = (id, name) => request(`/cases/${id}/view/${name}`);
const polygons = (id, which) =>
  request(`/cases/${id}/outlines/${which}`).then((answer) => answer.arrayBuffer());

/** Give each structure its outline from a binary answer, under the key that `wayOf` gives it. */
function addOutlines(buffer, structures, space, wayOf) {
  const headBytes = new DataView(buffer).getUint32(0, true);
  const head = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, headBytes)));
  const numbers = new Float32Array(buffer, 4 + headBytes);
  for (const { name, colour, start, loops, points } of head.structures) {
    const structure = structures.find((each) => each.name === name);
    const way = structure && wayOf(structure);
    if (!structure?.options.includes(way) || structure.outlines[way]) continue;
    let end = 3 * start;
    const lines = [...loops, ...Array(points).fill(1)].map((count) =>
      numbers.subarray(end, (end += 3 * count)),
    );
    structure.outlines[way] = new Outline(lines, space);
    structure.colour = `rgb(${colour})`;
  }
}

export async function loadFirst(id, structures) {
  const [layout, voxels, final] = await Promise.all([
    part(id, "layout.json").then((answer) => answer.json()),
    part(id, "cbct.gz").then(readVoxels),
    polygons(id, "final"),
  ]);
  const space = new Space(layout);
  addOutlines(final, structures, space, (structure) => structure.kept);
  for (const each of structures) {
    each.doubtful = Object.hasOwn(layout.doubtful, each.name)
      ? layout.doubtful[each.name].map(space.toIndex)
      : [];
  }
  return { layout, space, scans: { cbct: new Volume(voxels, layout.volumes.cbct, space) } };
}

/** Each part is shown as it arrives. */
export async function loadRest(id, layout, viewer) {
  const { space, state } = viewer;
  const doubts = async () => {
    const rows = new Map(Object.entries(await unzip(await part(id, "doubts.json.gz")).json()));
    for (const each of state.structures) each.doubts = rows.get(each.name);
  };
  const outlines = async (way) => {
    if (!state.structures.some((each) => each.options.includes(way) && !each.outlines[way])) return;
    addOutlines(await polygons(id, way), state.structures, space, () => way);
  };
  const volume = async (name) => {
    state.scans[name] ??= new Volume(
      await part(id, `${name}.gz`).then(readVoxels),
      layout.volumes[name],
      space,
    );
  };
  const jobs = [
    doubts(),
    ...["result", "deform", "rigid"].map(outlines),
    ...Object.keys(layout.volumes).map(volume),
  ];
  await Promise.all(jobs.map((job) => job.then(() => viewer.set())));
}
