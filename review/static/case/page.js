import { get, send } from "../api.js";
import { button, card, h, put } from "../dom.js";
import { words } from "../format.js";
import { legend } from "../viewer/legend.js";
import { toolbar } from "../viewer/toolbar.js";
import { Viewer } from "../viewer/viewer.js";
import { watch } from "../watch.js";
import { VERDICTS, decide, verdictButtons } from "./decision.js";
import { listenForKeys, showKeys } from "./keys.js";
import { loadFirst, loadRest } from "./load.js";
import { Review } from "./review.js";
import { WAYS, structureList } from "./structures.js";
import { banners, heading, record } from "./summary.js";

const CHOICES = [
  "Keep the result",
  "Take the deformed contour",
  "Take the rigid contour",
  "Leave the structure out",
];
const PENDING_MS = 300;

export async function casePage({ id, signal, reload }) {
  const review = new Review(await get(`/cases/${id}`));
  const [top, said, problems, stage] = [
    h("header.bar"),
    h("div"),
    h("div", { role: "alert" }),
    h("div.stage"),
  ];
  const page = h("div.case", top, h("div.banners", problems, said));
  const fail = (error) => problems.append(h("p.banner.bad", error.message));
  const describe = (detail) => (put(top, heading(detail, reload)), put(said, banners(detail)));
  let described = JSON.stringify(review.detail);

  /** What is decided on stays the revision that was loaded. A newer one is announced, never slipped in. */
  async function follow() {
    const now = await get(`/cases/${id}`);
    if (signal.aborted || described === (described = JSON.stringify(now))) return;
    if (!review.structures.length) return now.revision === review.detail.revision ? describe(now) : reload();
    describe(now);
    if (now.revision === review.detail.revision) review.detail = now;
    else if (!review.outdated) {
      review.outdated = true;
      review.dispatchEvent(new Event("outdated"));
      review.changed();
      const state = words(now.state).toLowerCase();
      problems.append(
        h(
          "p.banner.bad",
          `This case has changed since you opened it: ${state}. `,
          button("Load it again", reload),
        ),
      );
    }
  }

  describe(review.detail);
  watch.addEventListener("queue", () => follow().catch(console.warn), { signal });
  send(`/cases/${id}/opened`).catch(console.warn);
  if (!review.structures.length) {
    page.append(h("div.page", card("There are no contours to show", record(review.detail))));
    return page;
  }

  const shortcuts = reviewShortcuts(review, reload);
  const keys = button(["Keys", h("kbd", "?")], () => showKeys(shortcuts));
  const foot = h("div.bar.foot", h("p.notice", review.detail.notice), keys);
  page.append(h("div.work", stage, h("aside", structureList(review), foot, verdictButtons(review, reload))));
  listenForKeys(shortcuts, signal);
  if (review.detail.view === "ready") showImages(review, stage, shortcuts, signal).catch(fail);
  else if (review.detail.view === "pending") waitForImages(id, stage, signal, reload).catch(fail);
  else
    put(stage, h("p.empty", "There are no images of this case. Check its contours in the planning system."));
  return page;
}

function reviewShortcuts(review, reload) {
  const shortcuts = [
    [["j"], "Next structure", () => review.step(1)],
    [["k"], "Previous structure", () => review.step(-1)],
    [["d"], "Next doubtful slice", () => review.nextDoubt()],
    ...WAYS.map((way, i) => [[String(i + 1)], CHOICES[i], () => review.choose(way)]),
    ...Object.entries(VERDICTS).map(([verdict, { key, label }]) => [
      [key],
      label,
      () => decide(review, verdict, reload),
    ]),
    [["q"], "Back to the queue", () => (location.hash = "#/queue")],
    [["?"], "This list", () => showKeys(shortcuts)],
  ];
  return shortcuts;
}

/** The alternatives come with the images, so the page is loaded again once no one is typing in it. */
async function waitForImages(id, stage, signal, reload) {
  put(stage, h("p.empty", "The images are being made…"));
  while (!signal.aborted) {
    await new Promise((resolve) => setTimeout(resolve, PENDING_MS));
    const { view } = await get(`/cases/${id}`);
    if (view !== "pending" && !signal.aborted && !document.querySelector("dialog[open]")) reload();
  }
}

async function showImages(review, stage, shortcuts, signal) {
  put(stage, h("p.empty", "Loading the images…"));
  const { layout, space, scans } = await loadFirst(review.detail.id, review.structures);
  if (signal.aborted) return;
  const viewer = new Viewer(space, scans, review.structures, signal);
  const tools = toolbar(viewer, "plan_deform" in layout.volumes);
  shortcuts.push(...tools.shortcuts);
  put(stage, tools.element, viewer.element, legend(viewer));
  viewer.set({ overlay: review.selected.failed_checks.includes("score") ? "doubt" : "none" });
  review.attach(viewer);
  await new Promise((resolve) => viewer.addEventListener("draw", resolve, { once: true }));
  performance.mark("first-image");
  await loadRest(review.detail.id, layout, viewer);
  stage.classList.add("loaded");
}
