"""Predict each contour's Dice, and decide whether a person must look."""
