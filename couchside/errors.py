"""Errors whose text is written for the user."""


class CouchsideError(Exception):
    """A problem that trying again will not cure. The text names the cause, and never a patient."""


class InputError(CouchsideError):
    """The scans, structures or settings cannot be used as they are."""


class IncompleteSeriesError(InputError):
    """Slices of a series are missing."""


class RegistrationError(CouchsideError):
    """The two scans cannot be aligned."""


class BundleError(CouchsideError):
    """A model bundle is damaged or does not fit this release."""


class UnavailableError(CouchsideError):
    """A database or another service cannot be reached. Unlike the others, this one may pass."""


def one_line(error: BaseException) -> str:
    """Return the first line of an error's text, or its kind if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
