"""A scan's time, for people."""


def readable_time(digits: str) -> str:
    """Return as much of `YYYY-MM-DD HH:MM` as there is of YYYYMMDDHHMM."""
    return f"{digits[:4]}-{digits[4:6]}-{digits[6:8]} {digits[8:10]}:{digits[10:]}".strip("-: ")
