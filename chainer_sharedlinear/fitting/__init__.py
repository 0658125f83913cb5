"""Least squares and the pattern search for one layer, on host arrays."""
