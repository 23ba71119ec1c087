// Small SVG charts. Every point has its figures as a tooltip.
import { svg } from "./dom.js";

const MARGIN = { left: 46, right: 16, top: 10, bottom: 22 };

/** Return round values that span these, and are at least `least` apart. */
export function ticks(values, count = 4, least = 0) {
  const known = values.filter((value) => value != null);
  const [low, high] = [Math.min(...known), Math.max(...known)];
  const rough = Math.max((high - low) / count || 1, least);
  const step = [1, 2, 5, 10]
    .map((m) => m * 10 ** Math.floor(Math.log10(rough)))
    .find((s) => s >= rough * 0.999);
  const [first, last] = [Math.floor(low / step + 1e-6), Math.ceil(high / step - 1e-6)];
  return Array.from({ length: Math.max(last - first, 1) + 1 }, (_, i) => (first + i) * step);
}

function mark([x, y], { flagged, title, href }) {
  const shape = flagged
    ? svg("path", { class: "flagged", d: `M${x} ${y - 6}l5.5 10h-11z` })
    : svg("circle", { cx: x, cy: y, r: 3 });
  return svg(href ? "a" : "g", { href }, shape, svg("title", {}, title ?? ""));
}

/**
 * An axis is { ticks, format, title }. A series is { points, kind }, where a point is
 * { x, y, title, href, flagged } and the kind is "line", "dots" or "dashed".
 */
export function chart({ label, x, y, series, width = 420, height = 170 }) {
  const [left, bottom] = [MARGIN.left + (y.title ? 16 : 0), height - MARGIN.bottom - (x.title ? 16 : 0)];
  const scale =
    ({ ticks }, from, to) =>
    (value) =>
      from + ((value - ticks[0]) / (ticks.at(-1) - ticks[0])) * (to - from);
  const [across, up] = [scale(x, left, width - MARGIN.right), scale(y, bottom, MARGIN.top)];
  const place = (point) => [across(point.x), up(point.y)];
  const text = (attributes, content) =>
    content && svg("text", { "text-anchor": "middle", ...attributes }, content);

  const drawn = series.map(({ points, kind = "line" }) => {
    const known = points.filter((point) => point.y != null);
    return [
      kind !== "dots" && svg("polyline", { class: kind, points: known.map(place).join(" ") }),
      ["line", "dots"].includes(kind) && known.map((point) => mark(place(point), point)),
    ];
  });
  return svg(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": label },
    y.ticks.map((tick) => [
      svg("path", { class: tick ? "grid" : "zero", d: `M${left} ${up(tick)}H${width - MARGIN.right}` }),
      text({ x: left - 8, y: up(tick) + 4, "text-anchor": "end" }, y.format(tick)),
    ]),
    x.ticks.map((tick) => text({ x: across(tick), y: bottom + 16 }, x.format(tick))),
    text({ x: (left + width) / 2, y: height - 3 }, x.title),
    text({ transform: `translate(12 ${bottom / 2}) rotate(-90)` }, y.title),
    drawn,
  );
}
