"""Adapt a radiotherapy plan's contours to the day's cone-beam CT.

>>> import couchside
>>> result = couchside.adapt("plan", "cbct")  # doctest: +SKIP
>>> result.save("out")  # doctest: +SKIP
"""

from typing import TYPE_CHECKING, Any

from couchside.errors import CouchsideError

if TYPE_CHECKING:
    from couchside.adaptation import Adaptation, adapt

__all__ = ["Adaptation", "CouchsideError", "adapt"]


def __getattr__(name: str) -> Any:
    """Import torch only for those who adapt."""
    if name in __all__:
        from couchside import adaptation

        return getattr(adaptation, name)
    raise AttributeError(f"module 'couchside' has no attribute {name!r}")
