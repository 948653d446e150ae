"""Measurements of cuflash on a GPU: `python -m benchmarks --help`."""
