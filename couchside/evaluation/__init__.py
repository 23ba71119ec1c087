"""Measure a model bundle against true contours."""
