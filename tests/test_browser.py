"""The review page in Debian's Chromium, against the real web process. Jobs are run by hand, in this one."""

import io
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from urllib.request import urlopen

import numpy as np
import PIL.Image
import pydicom
import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from scipy import ndimage
from sqlalchemy import func, select

from couchside.contours.distance import Shape
from couchside.dicom.read_structures import read_structures
from couchside.geometry import Grid
from couchside.settings import Settings
from couchside.simulation.course import Course, structure_file
from couchside.simulation.patient import Patient
from couchside.tensors import Image, grid_points, tensor
from db import users, views
from db.database import Database
from db.heartbeats import Service, missing_services
from db.models import Case, ExportState, Role
from db.transitions import move_export
from tests import servers
from tests.clinic import Clinic
from tests.helpers import CPU, dataset_of, edited, program, tiny_plan, tiny_series, wait_for

PASSWORD = "a long enough password"
MARKUP = "<img src=x onerror=alert(1)>"
BALL_MM, BALL_OFFSET = 12, np.array([28, -15, 35])  # to the left, the front and the head
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def planning_system(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("received"), servers.free_port()
    with servers.storescp(folder, port):
        yield folder, f"TPS@127.0.0.1:{port}"


@pytest.fixture(scope="module")
def site(tmp_path_factory, planning_system):
    folder = tmp_path_factory.mktemp("site")
    rules = folder / "rules.toml"
    rules.write_text("[organs.Parotid]\npaired = true\nthreshold = 0.99\n")  # flags whatever the networks are
    settings = Settings(
        data=folder / "data",
        dicom_port=servers.free_port(),
        http_port=servers.free_port(),
        settle_seconds=0.05,
        send_to=planning_system[1],
        rules=rules,
    )
    database = Database(settings)
    database.migrate()
    users.add_user(database, "physicist", Role.ADMIN, PASSWORD, "test")
    users.add_user(database, "student", Role.VIEWER, None, "test")
    command = [sys.executable, "-m", "cli", "review", "--supervised"]
    # It ends its whole process group when its input is closed.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, env=settings.to_environment(), start_new_session=True
    ):
        wait_for(lambda: Service.WEB not in missing_services(database))
        with Clinic(settings, database) as clinic:
            yield clinic
    database.engine.dispose()


@pytest.fixture(scope="module")
def browser():
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program("chromium")) as it,
    ):
        yield it


@contextmanager
def window(browser):
    """A script's error, or a breach of the content security policy, fails the test."""
    faults = []
    with browser.new_context(viewport={"width": 1366, "height": 768}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield page
    assert not faults


@pytest.fixture
def page(browser):
    with window(browser) as page:
        yield page


def enter(page, site, place="queue", name="physicist"):
    page.goto(users.one_time_link(site.database, site.settings.page_url, name, "test"))
    expect(page).to_have_url(re.compile("#/queue$"))
    page.locator(".tabs a").first.wait_for()
    page.goto(f"{site.settings.page_url}/#/{place}")


def open_case(page, site, case_id, name="physicist"):
    enter(page, site, f"cases/{case_id}", name)
    page.locator(".stage.loaded").wait_for()


def arrive(site, *transfers, work=("prepare", "adapt", "view")):
    """Return the number of the case that these make."""
    for files in transfers:
        site.bring(files)
    for kind in work:
        site.work(kind)
    with site.database.read() as session:
        return session.scalar(select(func.max(Case.id)))


def stored_loops(site, case_id, which):
    with site.database.read() as session:
        file = views.set_file(session.get_one(Case, case_id), which)
    return loops_of(dataset_of(site.database.files.get(file)))


def loops_of(dataset):
    return {each.name: np.concatenate(each.loops).tolist() for each in read_structures(dataset)}


def structure(page, name):
    return page.locator(f'li[data-name="{name}"]')


def picture(page, plane):
    """Return what is on the screen in a pane, less its labels."""
    page.evaluate("new Promise(requestAnimationFrame)")
    address = page.locator(f".{plane} canvas").evaluate("canvas => canvas.toDataURL()")
    return np.asarray(PIL.Image.open(io.BytesIO(urlopen(address).read())).convert("RGB"), int)


@pytest.fixture(scope="module")
def turned(site, patient):
    """A prone, feet-first, tilted scan of a patient with a dense ball in them, and markup in every name."""
    centre = tensor(patient.isocentre + BALL_OFFSET, CPU)

    def distance(grid):
        return (grid_points(grid, CPU) - centre).norm(dim=-1) - BALL_MM

    around = Grid.spanning(centre.numpy() - 20, centre.numpy() + 20, 1)
    hu = torch.lerp(patient.hu.data, torch.tensor(2800.0), (0.5 - distance(patient.hu.grid)).clamp(0, 1))
    organs = {**patient.organs, "Ball": Shape(Image(distance(around), around))}
    course = Course(Patient(Image(hu, patient.hu.grid), organs), MARKUP, 160, "FFP")
    fraction = course.fraction(1, tilt_degrees=10, artefacts=0.3)
    kept = [each for each in course.structures if each.name in ("Ball", "Parotid_L", "Brainstem", "Body")]
    kept = [replace(each, name=MARKUP) if each.name == "Brainstem" else each for each in kept]
    plan = [*course.ct_files, structure_file(kept, course.ct_files, "<b>plan</b>")]
    named = ([edited(data, PatientName=MARKUP) for data in files] for files in (plan, fraction.files))
    return arrive(site, *named), fraction.motion.inverse(centre[None], polish=8)[0].numpy()


def test_a_flagged_case_is_changed_and_approved_and_those_contours_arrive(
    site, page, browser, course, fraction, planning_system
):
    case_id = arrive(site, course.plan_files, fraction.files, work=("prepare", "adapt"))
    page.goto(site.settings.page_url)
    page.get_by_label("Name").fill("physicist")
    page.get_by_label("Password").fill("not the right password")
    page.keyboard.press("Enter")
    expect(page.locator("form .banner.bad")).to_be_visible()
    page.get_by_label("Password").fill(PASSWORD)
    page.keyboard.press("Enter")
    row = page.get_by_role("row").filter(has_text="SECRET-ID")
    expect(row).to_contain_text("Needs review")
    row.get_by_role("link", name="Review").click()
    expect(page.locator(".stage")).to_contain_text("being made")
    site.work("view")
    page.locator(".stage.loaded").wait_for()

    entries = page.request.get(f"{site.settings.page_url}/api/cases/{case_id}").json()["structures"]
    worst = min(entries, key=lambda each: each["dice_lower_bound"] - each["threshold"])
    expect(page.locator("li.selected")).to_have_attribute("data-name", worst["name"])
    expect(page.locator(".axial .caption")).to_contain_text(f"slice {worst['doubtful_slices'][0]} ")
    expect(page.locator("aside")).to_contain_text("uncommissioned estimates")
    page.locator(".axial canvas").hover()
    page.mouse.wheel(0, -100)
    expect(page.locator(".axial .caption")).to_contain_text(f"slice {worst['doubtful_slices'][0] + 1} ")

    structure(page, "Parotid_L").get_by_role("button", name="Parotid_L").click()
    refined = picture(page, "axial")
    page.keyboard.press("3")
    assert (picture(page, "axial") != refined).any()
    structure(page, "Brainstem").get_by_role("button", name="Brainstem").click()
    page.get_by_role("button", name="Leave out").click()

    with window(browser) as colleague:
        open_case(colleague, site, case_id)
        colleague.keyboard.press("r")
        colleague.get_by_label("Reason").fill("too late")

        page.keyboard.press("a")
        expect(page.get_by_role("dialog")).to_contain_text("Parotid_L: rigid")
        page.get_by_label("TG-132").select_option("1")
        page.get_by_label("Comment").fill("rigid fits better")
        page.keyboard.press("Enter")
        expect(page.locator(".banner.good")).to_contain_text("TG-132 level 1: rigid fits better")

        colleague.keyboard.press("Enter")
        expect(colleague.get_by_role("dialog")).to_contain_text("has changed since you opened it")

    site.work("export")
    (received,) = planning_system[0].glob("RS*")
    result, rigid = (stored_loops(site, case_id, which) for which in ("result", "rigid"))
    assert result["Parotid_L"] != rigid["Parotid_L"]
    del result["Brainstem"]
    assert loops_of(pydicom.dcmread(received)) == result | {"Parotid_L": rigid["Parotid_L"]}

    expect(page.locator("header")).to_contain_text("Sent")
    page.get_by_role("button", name="Reject").click()
    page.get_by_label("Reason").fill("wrong after all")
    page.get_by_label("cannot be recalled").check()
    page.keyboard.press("Enter")
    expect(page.locator("header")).to_contain_text("Rejected")


def test_outlines_lie_on_the_anatomy_and_sides_are_right_when_prone_feet_first_and_tilted(site, page, turned):
    case_id, true_centre = turned
    open_case(page, site, case_id)
    page.get_by_label("Window").select_option("Bone")
    page.get_by_label("Overlay").select_option("none")
    structure(page, "Ball").get_by_role("button", name="Ball").click()
    structure(page, "Ball").get_by_role("checkbox").uncheck()
    expect(page.locator(".axial .caption")).to_contain_text("tilted 10.0°")

    def ball_in(plane):
        blobs, _ = ndimage.label(picture(page, plane).min(-1) > 245)
        return blobs == np.bincount(blobs.ravel())[1:].argmax() + 1

    def middle(mask):
        return np.array(ndimage.center_of_mass(mask))[::-1] + 0.5

    page.keyboard.press("f")  # this centres each pane on the outline
    for plane in ("axial", "coronal"):
        page.locator(f".{plane} canvas").click()
    page.evaluate("new Promise(requestAnimationFrame)")
    place = re.search(r"LPS (\S+), (\S+), (\S+) ", page.locator(".readout").inner_text()).groups()
    assert np.array(place, float) == pytest.approx(true_centre, abs=2)
    page.keyboard.press("0")

    # Radiological orientation: the way from the middle of each pane to the ball's sides.
    towards = {
        "axial": {"L": (1, 0), "A": (0, -1)},
        "coronal": {"L": (1, 0), "S": (0, -1)},
        "sagittal": {"A": (-1, 0), "S": (0, -1)},
    }
    for fusion in ("CBCT", "Plan CT"):
        page.get_by_role("button", name=fusion, exact=True).click()
        for plane, sides in towards.items():
            pane, ball, plain = page.locator(f".pane.{plane}"), ball_in(plane), picture(page, plane)
            structure(page, "Ball").get_by_role("checkbox").check()
            line = np.abs(picture(page, plane) - plain).max(-1) > 30
            structure(page, "Ball").get_by_role("checkbox").uncheck()
            enclosed = ndimage.binary_erosion(ndimage.binary_fill_holes(line), iterations=2)  # to mid-line
            pixel_mm = BALL_MM / np.sqrt(ball.sum() / np.pi)
            assert 2 * (enclosed & ball).sum() / (enclosed.sum() + ball.sum()) > 0.8, (fusion, plane)
            assert np.linalg.norm(middle(enclosed) - middle(ball)) * pixel_mm < 1, (fusion, plane)
            box, half = pane.bounding_box(), np.array(ball.shape[::-1]) / 2
            for letter, way in sides.items():
                label = pane.get_by_text(letter, exact=True).bounding_box()
                assert (np.subtract([label["x"], label["y"]], [box["x"], box["y"]]) - half) @ way > 100
                assert (middle(ball) - half) @ way * pixel_mm > 10, (plane, letter)


def test_every_way_to_look_changes_the_picture(site, page, turned):
    open_case(page, site, turned[0])
    page.locator(".axial canvas").hover()
    seen = [picture(page, "axial")]
    for key in "bbbbgooocwsf+hd":
        page.keyboard.press(key)
        seen.append(picture(page, "axial"))
    assert len({each.tobytes() for each in seen}) == len(seen)


def test_markup_in_names_stays_text_on_every_page(site, page, turned):
    open_case(page, site, turned[0])
    case = page.request.get(f"{site.settings.page_url}/api/cases/{turned[0]}").json()
    expect(page.locator(".structures")).to_contain_text(MARKUP)
    page.keyboard.press("a")
    expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
    expect(page.locator("img[onerror]")).to_have_count(0)
    named = ["queue?list=all", f"plans/{case['plan']}", "patients", f"patients/{case['patient']['id']}"]
    others = {"department": "Score drift", "accuracy": "No corrected", "audit": "Login", "users": "student"}
    for place, text in (dict.fromkeys(named, MARKUP) | others).items():
        page.goto(f"{site.settings.page_url}/#/{place}")
        expect(page.locator("main")).to_contain_text(text)
        expect(page.locator("img[onerror], main .banner.bad")).to_have_count(0)


def test_a_viewer_is_offered_no_decision(site, page, turned):
    open_case(page, site, turned[0], "student")
    page.keyboard.press("a")
    page.keyboard.press("4")
    expect(page.locator("dialog, .verdicts button, .options, .chosen")).to_have_count(0)


def test_a_later_scan_asks_for_a_confirmation_even_in_an_open_dialog(site, page, turned):
    open_case(page, site, turned[0])
    page.keyboard.press("e")
    arrive(site, tiny_series(patient_id=MARKUP, PatientName=MARKUP, SeriesTime="235959"), work=())
    page.keyboard.press("Enter")
    page.get_by_label("scanned again later").check()
    expect(page.locator("header")).to_contain_text("Needs review")
    page.keyboard.press("Enter")
    expect(page.locator(".banner.good")).to_contain_text("Released for editing by physicist")


def test_every_link_to_a_record_leads_to_one(site, page, turned):
    open_case(page, site, turned[0])
    page.get_by_role("button", name="Record").click()
    for place, count in ((None, 2), ("queue", 1), ("audit", 1)):
        if place:
            page.goto(f"{site.settings.page_url}/#/{place}")
            page.get_by_role("link", name=re.compile("CSV")).wait_for()
        expect(links := page.locator('a[href^="/api"]')).to_have_count(count)
        assert all(page.request.get(link.evaluate("a => a.href")).ok for link in links.all())


def test_a_failed_case_is_retried_and_an_undelivered_one_resent(site, page):
    case_id = arrive(site, tiny_plan("UNLUCKY"), tiny_series(patient_id="UNLUCKY"), work=("adapt",))
    enter(page, site)
    row = page.get_by_role("row").filter(has_text="UNLUCKY")

    def remedy(name):
        row.get_by_role("button", name=name).click()
        page.get_by_role("dialog").get_by_role("button", name=name).click()
        expect(page.get_by_role("dialog")).to_have_count(0)

    remedy("Retry")
    site.settle()
    assert site.finish()
    with site.database.write() as session:
        move_export(session, session.get_one(Case, case_id).exports[0], ExportState.FAILED, "it was down")
    remedy("Resend")
    with site.database.read() as session:
        assert [each.state for each in session.get_one(Case, case_id).exports] == [ExportState.PENDING]


def test_a_held_case_appears_by_itself_notifies_without_a_name_and_takes_its_remedy(site, page):
    page.add_init_script(
        "window.shown = [];"
        "window.Notification = class { static permission = 'granted'; constructor(...a) { shown.push(a) } }"
    )
    enter(page, site)
    page.get_by_label("Search").fill("TWO-PLANS")
    expect(page.locator(".queue")).to_contain_text("No case")
    plans = [tiny_plan("TWO-PLANS", label) for label in ("First", "Second")]
    case_id = arrive(site, *plans, tiny_series(patient_id="TWO-PLANS"), work=())
    page.get_by_role("button", name="Choose a plan").click()
    wait_for(lambda: page.evaluate("shown.length"), 10)
    shown = str(page.evaluate("shown"))
    assert f"Case {case_id} needs attention" in shown
    assert "TWO-PLANS" not in shown and "Phantom" not in shown
    page.get_by_label("Second").check()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    site.settle()
    expect(page.locator(".queue")).to_contain_text("Queued")
    assert site.chosen_plan() == "Second"

    page.context.set_offline(True)
    expect(page.locator("#trouble")).to_contain_text("The server does not answer")
    page.context.set_offline(False)
    page.context.clear_cookies()
    expect(page.locator("main")).to_contain_text("Your session has ended")


def test_the_queue_does_not_take_back_the_address_of_a_page_that_is_opening(site, page):
    enter(page, site)
    page.get_by_label("Search").evaluate(  # leave in the very task in which the queue's next answers are read
        """(field) => {
          const all = Promise.all.bind(Promise);
          Promise.all = (parts) => all(parts).then((answers) => {
            if (answers[0]?.cases) [Promise.all, location.hash] = [all, "#/department"];
            return answers;
          });
          field.value = "anyone";
          field.dispatchEvent(new Event("input", { bubbles: true }));
        }"""
    )
    expect(page.locator("main")).to_contain_text("By machine")
    expect(page).to_have_url(re.compile("#/department$"))
