"""GDCM, which pydicom imports, takes any module or folder named `dl` for one of Python 2's, and fails."""

import sys
from importlib import import_module


def import_gdcm() -> None:
    """Import it with `dl` out of sight, and leave the user's own `dl` as it was."""
    theirs = sys.modules.get("dl")
    sys.modules["dl"] = None  # type: ignore[assignment]
    try:
        import_module("gdcm")
    finally:
        del sys.modules["dl"]
        if theirs:
            sys.modules["dl"] = theirs
