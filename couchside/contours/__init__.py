"""Polygons to signed distances and back, with no rounding to voxels on the way."""
