"""Benchmarks of the shrinking tools and the export."""
