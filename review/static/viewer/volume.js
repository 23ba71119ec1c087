import { AXES, clamp } from "./space.js";

export const unzip = (response) => new Response(response.body.pipeThrough(new DecompressionStream("gzip")));

/** Read a part that holds the low bytes of all its voxels, and then the high ones. */
export async function readVoxels(response) {
  const bytes = new Uint8Array(await unzip(response).arrayBuffer());
  const voxels = new Int16Array(bytes.length / 2);
  for (let i = 0, count = voxels.length; i < count; i++) voxels[i] = bytes[i] | (bytes[count + i] << 8);
  return voxels;
}

/** Voxels on the displayed CBCT's axes. Voxel `i` lies at `start + i * step` in the viewer's space. */
export class Volume {
  constructor(voxels, { size, affine }, space) {
    if (voxels.length !== size[0] * size[1] * size[2]) throw new Error("An image arrived incomplete.");
    this.voxels = voxels;
    this.size = size;
    this.strides = [1, size[0], size[0] * size[1]];
    this.start = space.toIndex(AXES.map((row) => affine[row][3]));
    this.step = AXES.map((a) => Math.hypot(...AXES.map((row) => affine[row][a])) / space.spacing[a]);
  }

  #along(axis, position) {
    return clamp((position - this.start[axis]) / this.step[axis], 0, this.size[axis] - 1);
  }

  at(point) {
    return this.voxels[
      AXES.reduce((sum, a) => sum + Math.round(this.#along(a, point[a])) * this.strides[a], 0)
    ];
  }

  /** Return the values on a plane, row by row, interpolated along its normal. */
  slice({ across, down, normal }, position) {
    const { voxels, size, strides } = this;
    const at = this.#along(normal, position);
    const share = at % 1;
    const next = share ? strides[normal] : 0;
    const [width, height, stride] = [size[across], size[down], strides[across]];
    const values = new Int16Array(width * height);
    for (let row = 0, to = 0; row < height; row++) {
      let from = Math.floor(at) * strides[normal] + row * strides[down];
      for (let column = 0; column < width; column++, from += stride) {
        values[to++] = Math.round(voxels[from] + share * (voxels[from + next] - voxels[from]));
      }
    }
    return values;
  }
}
