import { closeButton, openDialog } from "../dialog.js";
import { h } from "../dom.js";

const NAMES = { ArrowUp: "↑", ArrowDown: "↓", PageUp: "Page Up", PageDown: "Page Down" };
const MOUSE = [
  ["Wheel", "Scroll through slices"],
  ["Ctrl + wheel", "Zoom"],
  ["Click or drag", "Move the crosshair"],
  ["Shift or middle drag", "Pan"],
  ["Right drag", "Window and level"],
  ["Double click", "One plane or three"],
];

export function showKeys(shortcuts) {
  const keys = shortcuts.map(([[key], meaning]) => [NAMES[key] ?? key.toUpperCase(), meaning]);
  const lines = [...keys, ...MOUSE].map(([key, meaning]) => h("li", h("kbd", key), meaning));
  openDialog(
    "Keys and mouse",
    h("div.buttons.corner", closeButton("Close")),
    h("ul.shortcuts", lines),
  ).classList.add("large");
}

/** `shortcuts` are [keys, what they do, action], and can be added to later. */
export function listenForKeys(shortcuts, signal) {
  const onKey = (event) => {
    const busy = document.querySelector("dialog[open]") || event.target.matches("select");
    if (busy || event.ctrlKey || event.metaKey || event.altKey) return;
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const action = shortcuts.find(([keys]) => keys.includes(key))?.[2];
    if (!action) return;
    event.preventDefault();
    action();
  };
  addEventListener("keydown", onKey, { signal });
}
