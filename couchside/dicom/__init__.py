"""Reading and writing DICOM objects. Nothing here needs torch or a network."""
