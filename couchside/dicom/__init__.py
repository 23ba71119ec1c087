"""Reading and writing DICOM objects. Nothing here needs torch or a network."""

from couchside.gdcm_import import import_gdcm

import_gdcm()
