"""Align the planning CT with the CBCT. `align.register` is the entry point."""
