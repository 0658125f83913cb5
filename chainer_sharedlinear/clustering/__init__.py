"""``cluster_weights``: post-training quantization, and the grids that it leaves."""
