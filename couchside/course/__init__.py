"""Adapt a whole course of CBCTs to one plan, and follow each structure through it."""
