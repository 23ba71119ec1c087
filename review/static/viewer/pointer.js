// The mouse and the touchpad on a pane.
import { clamp } from "./space.js";

const NOTCH_PIXELS = 40;

export function followPointer(viewer, pane) {
  const { canvas } = pane;
  const pixelOf = (event) => {
    const box = canvas.getBoundingClientRect();
    return [event.clientX - box.left, event.clientY - box.top];
  };
  const pointOf = (event) => pane.pointAt(...pixelOf(event));
  let [drag, rolled] = [null, 0];

  function startDrag(event) {
    const grabbed = pointOf(event);
    const { level, width } = viewer.state.window;
    if (event.button === 1 || event.shiftKey) return (now) => viewer.pan(pointOf(now), grabbed);
    if (event.button === 0) return (now) => viewer.moveTo(pointOf(now));
    return (now) =>
      viewer.setWindow({
        level: clamp(Math.round(level + 2 * (now.clientY - event.clientY)), -1000, 3000),
        width: clamp(Math.round(width * 1.005 ** (now.clientX - event.clientX)), 10, 5000),
      });
  }

  function roll(event) {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode ? NOTCH_PIXELS : 1);
    if (event.ctrlKey || event.metaKey)
      return viewer.zoomBy(1.004 ** -clamp(pixels, -50, 50), pointOf(event));
    // A wheel's notch is one slice, however far the system makes it. A touchpad's small steps add up.
    rolled += pixels;
    if (Math.abs(rolled) < NOTCH_PIXELS) return;
    viewer.scroll(pane, -Math.sign(rolled));
    rolled = 0;
  }

  canvas.addEventListener("pointerdown", (event) => {
    event.preventDefault();
    document.activeElement?.blur();
    canvas.setPointerCapture(event.pointerId);
    (drag = startDrag(event))(event);
  });
  canvas.addEventListener("pointermove", (event) => {
    drag?.(event);
    viewer.hover(pane, pixelOf(event));
  });
  canvas.addEventListener("lostpointercapture", () => (drag = null));
  canvas.addEventListener("pointerleave", () => viewer.hover(pane, null));
  canvas.addEventListener("wheel", roll, { passive: false });
  canvas.addEventListener("dblclick", () => viewer.maximise(pane));
  canvas.addEventListener("contextmenu", (event) => event.preventDefault());
}
