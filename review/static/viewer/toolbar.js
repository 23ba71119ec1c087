import { button, h, put, select } from "../dom.js";
import { WINDOWS } from "./viewer.js";

export const FUSIONS = {
  cbct: "CBCT",
  blend: "Blend",
  checker: "Checker",
  spyglass: "Spyglass",
  plan: "Plan CT",
};
const OVERLAYS = { none: "No overlay", doubt: "Expected error", field: "Deformation", jacobian: "Jacobian" };
const REGISTRATIONS = { deform: "Deformed", rigid: "Rigid" };

const after = (values, value) => values[(values.indexOf(value) + 1) % values.length];

/** Return the viewer's controls, and their shortcuts as [keys, what they do, action]. */
export function toolbar(viewer, deformable) {
  const { state } = viewer;
  const overlays = Object.entries(OVERLAYS).slice(0, deformable ? 4 : 2);
  const registrations = Object.entries(REGISTRATIONS).slice(deformable ? 0 : 1);
  const presetName = () => Object.keys(WINDOWS).find((name) => WINDOWS[name] === state.window) ?? "";
  const menu = (label, options, change) => {
    const onchange = ({ target }) => (change(target.value), target.blur());
    return select({ "aria-label": label, title: label, onchange }, options);
  };
  const flip = (name) => () => viewer.set({ [name]: !state[name] });
  const fitSelected = () => viewer.fit(state.selected?.outlines[state.selected.choice]);

  const windows = menu(
    "Window (W)",
    Object.keys(WINDOWS).map((name) => [name, name]),
    (name) => viewer.setWindow(WINDOWS[name]),
  );
  windows.append(h("option", { value: "", hidden: true }, "Custom"));
  const overlay = menu("Overlay (O)", overlays, (overlay) => viewer.set({ overlay }));
  const registration = menu("Registration of the planning CT (G)", registrations, (registration) =>
    viewer.set({ registration }),
  );
  const fusions = Object.entries(FUSIONS).map(([fusion, label]) =>
    button(label, () => viewer.set({ fusion }), "", { value: fusion }),
  );
  const mix = h("input", {
    type: "range",
    max: 1,
    step: 0.05,
    "aria-label": "Share of the planning CT",
    oninput: () => viewer.set({ mix: mix.valueAsNumber }),
  });
  const compare = button("Compare", flip("compare"), "", {
    title: "Show the structure's other outlines (C)",
  });
  const outlines = button("Outlines", flip("bare"), "", { title: "Show or hide all outlines (H)" });
  const solo = button("Solo", flip("solo"), "", { title: "Show only the selected structure (S)" });
  const zoom = button("Zoom", () => (state.zoom === 1 ? fitSelected() : viewer.fit()), "", {
    title: "Zoom to the structure (F), or out to the whole scan (0)",
  });

  viewer.addEventListener("change", () => {
    [windows.value, overlay.value, registration.value] = [presetName(), state.overlay, state.registration];
    for (const each of fusions) each.ariaPressed = each.value === state.fusion;
    [compare.ariaPressed, outlines.ariaPressed, zoom.ariaPressed] = [
      state.compare,
      !state.bare,
      state.zoom !== 1,
    ];
    solo.ariaPressed = state.solo;
    [mix.value, mix.hidden, registration.hidden] = [
      state.mix,
      state.fusion !== "blend",
      state.fusion === "cbct",
    ];
  });
  viewer.set({ registration: registrations[0][0] });

  const cycle = (name, pairs) => () =>
    viewer.set({
      [name]: after(
        pairs.map(([value]) => value),
        state[name],
      ),
    });
  const scroll = (steps) => () => viewer.scroll(viewer.active, steps);
  const shortcuts = [
    [["ArrowUp"], "Next slice", scroll(1)],
    [["ArrowDown"], "Previous slice", scroll(-1)],
    [["PageUp"], "Five slices on", scroll(5)],
    [["PageDown"], "Five slices back", scroll(-5)],
    [["+", "="], "Zoom in", () => viewer.zoomBy(1.25)],
    [["-"], "Zoom out", () => viewer.zoomBy(0.8)],
    [["f"], "Zoom to the structure", fitSelected],
    [["0"], "Show the whole scan", () => viewer.fit()],
    [["m"], "One plane or three", () => viewer.maximise(viewer.active)],
    [["w"], "Next window", () => viewer.setWindow(WINDOWS[after(Object.keys(WINDOWS), presetName())])],
    [["b"], "Next way to show the planning CT", cycle("fusion", Object.entries(FUSIONS))],
    [["g"], "Deformed or rigid planning CT", cycle("registration", registrations)],
    [["o"], "Next overlay", cycle("overlay", overlays)],
    [["c"], "Compare the structure's outlines", flip("compare")],
    [["s"], "Only the selected structure", flip("solo")],
    [["h"], "Hide or show all outlines", flip("bare")],
  ];
  const groups = [h("div.segments", fusions), registration, mix, h("span.spacer"), windows, overlay];
  return {
    element: put(h("div.toolbar"), groups, h("div.segments", outlines, solo, compare, zoom)),
    shortcuts,
  };
}
