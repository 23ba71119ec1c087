// Colour scales, as tables from a 16-bit voxel to a pixel. None rests on telling red from green.
import { clamp } from "./space.js";

export const ERROR_SCALE = [
  [60, 130, 255],
  [235, 235, 235],
  [255, 215, 0],
  [255, 70, 0],
];
export const JACOBIAN_SCALE = [
  [40, 120, 255],
  [128, 128, 128],
  [255, 140, 0],
];
export const JACOBIAN_RANGE = 1.5;

export const css = (rgb) => `rgb(${rgb.join(" ")})`;

export function shade(scale, share) {
  const at = clamp(share, 0, 1) * (scale.length - 1);
  const below = Math.min(Math.floor(at), scale.length - 2);
  return scale[below].map((value, i) => Math.round(value + (at - below) * (scale[below + 1][i] - value)));
}

const pixel = (red, green, blue, alpha) => (alpha << 24) | (blue << 16) | (green << 8) | red;

function tabulate(colourOf) {
  const pixels = new Uint32Array(65536);
  for (let value = -32768; value < 32768; value++) pixels[value & 0xffff] = colourOf(value);
  return pixels;
}

export function greys({ level, width }) {
  return tabulate((hu) => {
    const grey = Math.round(255 * clamp((hu - level) / width + 0.5, 0, 1));
    return pixel(grey, grey, grey, 255);
  });
}

let jacobian;

/** No change is clear, and a fold is magenta. */
export function jacobianColours() {
  return (jacobian ??= tabulate((thousandths) => {
    if (thousandths <= 0) return pixel(255, 0, 255, 220);
    const change = clamp(Math.log(thousandths / 1000) / Math.log(JACOBIAN_RANGE), -1, 1);
    return pixel(...JACOBIAN_SCALE.at(change < 0 ? 0 : -1), Math.round(190 * Math.abs(change)));
  }));
}
