"""Time the review page in Chromium, without a GPU: a case's first image, and scrolling with 60 structures.

The case is the phantom's, with a CBCT of 93 slices of 512 x 512, adapted and served by the real services.
"""

import argparse
import shutil
import tempfile
from statistics import median

import numpy as np
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.sizes import with_copies
from cli.demo import free_ports
from cli.supervisor import Supervisor
from couchside.settings import Address, Settings
from couchside.simulation.course import Course, structure_file
from couchside.simulation.phantom import make_phantom
from db import users
from db.models import Role
from workers.export import send

_STRUCTURES = 60
_PATIENCE_SECONDS = 600
_FIRST_IMAGE = "performance.getEntriesByName('first-image')[0]?.startTime"
# One notch of the wheel a frame, to and fro through the middle of the scan, where the structures are.
_SCROLL = """async (canvas) => {
  const times = [];
  for (let frame = 0; frame <= 120; frame++) {
    const { x, y, width, height } = canvas.getBoundingClientRect();
    const place = { clientX: x + width / 2, clientY: y + height / 2 };
    canvas.dispatchEvent(new WheelEvent("wheel", { ...place, deltaY: (frame + 20) % 80 < 40 ? 100 : -100 }));
    await new Promise(requestAnimationFrame);
    times.push(performance.now());
  }
  return times;
}"""


def _wait_for_view(page: Page, url: str) -> None:
    for _ in range(_PATIENCE_SECONDS):
        if page.request.get(url).json().get("view") == "ready":
            return
        page.wait_for_timeout(1000)
    raise SystemExit(f"the case had no view after {_PATIENCE_SECONDS} s")


def _first_image_seconds(browser: Browser, logged_in: Page, url: str) -> float:
    """From following a link, with nothing in the browser's cache."""
    cookies = logged_in.context.storage_state()
    with browser.new_context(viewport=logged_in.viewport_size, storage_state=cookies) as context:
        page = context.new_page()
        page.goto(url)
        page.locator(".stage.loaded").wait_for()
        return page.evaluate(_FIRST_IMAGE) / 1000


def _measure(browser: Browser, page: Page, url: str, rounds: int) -> None:
    start = page.evaluate("url => (location.href = url, performance.now())", url)
    page.locator(".stage.loaded").wait_for()
    opened = (page.evaluate(_FIRST_IMAGE) - start) / 1000
    shown = page.locator(".structures .row input:checked").count()
    page.goto("about:blank")
    seconds = [_first_image_seconds(browser, page, url) for _ in range(rounds)]
    print(f"{shown} structures, in a window of {page.viewport_size}. First image (target 1 s):")
    print(f"  from the queue, the first time that anyone opens the case: {opened:.2f} s")
    print(
        f"  from a link, in a new browser profile: median {median(seconds):.2f} s, worst {max(seconds):.2f} s"
    )
    print("Frames a second (target 30)      mean  95% of frames")
    for fusion, overlay in (("CBCT", "No overlay"), ("Blend", "Expected error")):
        for plane in ("axial", "coronal", "sagittal"):
            page.goto("about:blank")
            page.goto(url)
            page.locator(".stage.loaded").wait_for()
            page.get_by_role("button", name=fusion, exact=True).click()
            page.get_by_label("Overlay").select_option(label=overlay)
            gaps = np.diff(page.locator(f".{plane} canvas").evaluate(_SCROLL)) / 1000
            title = f"{plane}, {fusion}, {overlay}".lower()
            print(f"{title:32}{1 / gaps.mean():5.0f} {1 / np.quantile(gaps, 0.95):5.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--window", type=int, nargs=2, default=[1920, 1080], metavar=("WIDTH", "HEIGHT"))
    given = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        raise SystemExit("chromium is not installed")
    course = Course(make_phantom(0), "BENCHMARK", given.pixels)
    plan = [*course.ct_files, structure_file(with_copies(course.structures, _STRUCTURES), course.ct_files)]
    dicom_port, http_port = free_ports(2)
    with tempfile.TemporaryDirectory() as data, sync_playwright() as playwright:
        settings = Settings(data=data, dicom_port=dicom_port, http_port=http_port)
        with (
            Supervisor(settings) as services,
            playwright.chromium.launch(executable_path=chromium) as browser,
        ):
            for files in (plan, course.fraction(1).files):
                send(files, "SCANNER", Address("COUCHSIDE", "127.0.0.1", dicom_port))
            users.add_user(services.database, "benchmark", Role.REVIEWER, None, "benchmark")
            width, height = given.window
            page = browser.new_page(viewport={"width": width, "height": height})
            page.goto(users.one_time_link(services.database, settings.page_url, "benchmark", "benchmark"))
            page.locator(".tabs a").first.wait_for()
            _wait_for_view(page, f"{settings.page_url}/api/cases/1")
            _measure(browser, page, f"{settings.page_url}/#/cases/1", given.rounds)


if __name__ == "__main__":
    main()
