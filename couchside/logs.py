"""Logging that holds no patient data."""

import logging
import warnings


def configure_logging() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    for package in ("cli", "couchside", "db", "dicom_listener", "review", "workers"):
        logging.getLogger(package).setLevel(logging.INFO)
    # These quote the values that they dislike, names and IDs among them.
    for library in ("pydicom", "pynetdicom"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module="pydicom")
