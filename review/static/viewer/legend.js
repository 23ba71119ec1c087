// The line under the planes: what the colours and dashes mean, and the values under the pointer.
import { h, put, svg } from "../dom.js";
import { ERROR_SCALE, JACOBIAN_RANGE, JACOBIAN_SCALE, css } from "./colours.js";
import { DASHES, ERROR_RANGE_MM } from "./overlays.js";
import { AXES } from "./space.js";

const ramp = (scale) => h("i.ramp", { css: { background: `linear-gradient(to right, ${scale.map(css)})` } });

const stroke = (colour, width, dashes, label) =>
  h(
    "span.key",
    svg(
      "svg",
      { width: 26, height: 8 },
      svg("path", {
        d: "M0 4H26",
        stroke: colour,
        "stroke-width": width,
        "stroke-dasharray": dashes.join(" "),
      }),
    ),
    label,
  );

function overlayKey({ overlay, selected }) {
  if (overlay === "field") return "Arrows: motion since the plan beyond the rigid match, to scale";
  if (overlay === "jacobian") {
    const [low, high] = [1 / JACOBIAN_RANGE, JACOBIAN_RANGE].map((ratio) => ratio.toFixed(2));
    return [`Volume today/plan ${low}`, ramp(JACOBIAN_SCALE), `${high}; magenta is a fold`];
  }
  if (overlay !== "doubt") return null;
  if (selected?.choice !== "result" || !selected.doubts) return "No error estimate for this outline";
  return ["Expected error 0", ramp(ERROR_SCALE), `≥ ${ERROR_RANGE_MM} mm`];
}

function outlineKeys({ selected, compare, bare }) {
  if (bare) return h("b.warn", "Outlines are hidden");
  if (!selected || !compare) return null;
  return Object.keys(selected.outlines).map((way) =>
    way === selected.choice
      ? stroke(selected.colour, 3, [], `${selected.labels[way]} (chosen)`)
      : stroke("#fff", 1.25, DASHES[way], selected.labels[way]),
  );
}

function values({ active, state, space }) {
  const { scans, window, overlay } = state;
  const point = active.pointer ?? state.cursor;
  const inside = AXES.every((a) => Math.abs(point[a] - (space.size[a] - 1) / 2) <= space.size[a] / 2);
  const plan = state.fusion !== "cbct" && scans[`plan_${state.registration}`];
  const field = [..."xyz"].map((axis) => scans[`field_${axis}`]?.at(point) / 100);
  const here = [
    `CBCT ${scans.cbct.at(point)} HU`,
    plan && `CT ${plan.at(point)} HU`,
    overlay === "field" && !field.some(isNaN) && `moved ${Math.hypot(...field).toFixed(1)} mm`,
    overlay === "jacobian" && scans.jacobian && `Jacobian ${(scans.jacobian.at(point) / 1000).toFixed(2)}`,
    `LPS ${space
      .toLps(point)
      .map((mm) => mm.toFixed(1))
      .join(", ")}`,
  ];
  return [...(inside ? here : []), `W ${window.width} L ${window.level}`].filter(Boolean).join(" · ");
}

export function legend(viewer) {
  const [keys, readout] = [h("span.keys"), h("span.readout")];
  viewer.addEventListener("change", () =>
    put(keys, h("span.key", overlayKey(viewer.state)), outlineKeys(viewer.state)),
  );
  viewer.addEventListener("draw", () => (readout.textContent = values(viewer)));
  return h("div.legend", keys, readout);
}
