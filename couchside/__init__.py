"""Adapt a radiotherapy plan's contours to the day's cone-beam CT.

>>> import couchside
>>> result = couchside.adapt("plan", "cbct")  # doctest: +SKIP
>>> result.save("out")  # doctest: +SKIP
"""

from importlib import import_module
from typing import TYPE_CHECKING

from couchside.errors import CouchsideError

__all__ = [
    "Adaptation",
    "CouchsideError",
    "Report",
    "ScanResult",
    "StructureReport",
    "Trend",
    "adapt",
    "adapt_course",
]

if TYPE_CHECKING:
    from couchside.adaptation import adapt
    from couchside.course.study import adapt_course
    from couchside.course.trend import ScanResult, Trend
    from couchside.report import Report, StructureReport
    from couchside.result import Adaptation
else:  # a type checker that saw `__getattr__` would accept any name
    _HOMES = {
        "Adaptation": "result",
        "Report": "report",
        "ScanResult": "course.trend",
        "StructureReport": "report",
        "Trend": "course.trend",
        "adapt": "adaptation",
        "adapt_course": "course.study",
    }

    def __getattr__(name):
        """Import torch only for those who adapt."""
        if name not in _HOMES:
            raise AttributeError(f"module 'couchside' has no attribute {name!r}")
        import_module("couchside.dicom")  # before pydicom, whose own import it guards
        return getattr(import_module(f"couchside.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
