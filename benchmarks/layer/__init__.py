"""Benchmarks of the layer."""
