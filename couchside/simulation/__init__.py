"""Synthetic patients, days and scans, for training, tests, benchmarks and the demo."""
