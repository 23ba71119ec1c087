"""A case as a page to print."""

import base64
import hashlib
from datetime import UTC
from importlib.resources import files

import jinja2
from fastapi.responses import HTMLResponse

from couchside.times import readable_time
from db.models import Case, Role, now
from review.access import Caller, Id, Store, router_for
from review.downloads import audit
from review.guard import POLICY
from review.rows import case_detail

ROUTERS = (viewer,) = (router_for(Role.VIEWER),)
_STYLE = files("review").joinpath("report.css").read_text()
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_PAGES = jinja2.Environment(
    loader=jinja2.PackageLoader("review", "."), autoescape=True, undefined=jinja2.StrictUndefined
)
_PAGES.filters |= {
    "local": lambda time: f"{time.replace(tzinfo=UTC).astimezone():%Y-%m-%d %H:%M:%S %Z}",
    "figure": lambda value, form: "" if value is None else format(value, form),
    "day": readable_time,
}


@viewer.get("/cases/{id}/report", response_class=HTMLResponse)
def report(id: Id, caller: Caller, database: Store) -> HTMLResponse:
    """A page to print or save, which needs no other file."""
    case = case_detail(database, id)
    with database.read() as session:
        stored = session.get_one(Case, id)
        source = {
            "file": stored.final_file,
            "models": (stored.report or {}).get("models"),
            "scan": stored.series.uid,
        }
    audit(database, "report_printed", caller.name, id)
    page = _PAGES.get_template("report.html").render(
        case=case, style=_STYLE, by=caller.name, now=now(), **source
    )
    return HTMLResponse(
        page, headers={"Content-Security-Policy": f"{POLICY}; style-src 'sha256-{_STYLE_HASH}'"}
    )
