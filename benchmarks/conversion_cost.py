"""Time and peak memory of from_linear on large random layers, with 2,000 samples (POSIX only)."""

from __future__ import annotations

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import chainer.links as L
import numpy as np
from markdown_table import print_header, print_row

from chainer_sharedlinear import SharedLinear


def convert(in_size: int, out_size: int, n: int, seed: int) -> tuple[float, float]:
    """Return seconds, and the whole process's peak in GB."""
    np.random.seed(seed)
    rng = np.random.default_rng(seed)
    dense = L.Linear(in_size, out_size)
    # Like a hidden layer's output: 500 causes of falling strength, then a ReLU.
    causes = rng.standard_normal((2000, 500), "f") / np.arange(1, 501, dtype="f") ** 0.5
    x = np.maximum(causes @ rng.standard_normal((500, in_size), "f"), 0)
    start = time.perf_counter()
    SharedLinear.from_linear(dense, x, n_shares=n)
    seconds = time.perf_counter() - start
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def main() -> None:
    print_header("Conversion, worst of three seeds", "layer", "seconds", "peak memory, GB")
    for in_size, out_size, n in ((1000, 900, 10), (4096, 4096, 8), (25088, 4096, 49)):
        runs = []
        for seed in range(3):
            with ProcessPoolExecutor(1) as pool:  # a new process has a peak of its own
                runs.append(pool.submit(convert, in_size, out_size, n, seed).result())
        seconds, peak = np.max(runs, axis=0)
        print_row(f"{in_size} to {out_size}, n = {n}", f"{seconds:.0f}", f"{peak:.1f}")


if __name__ == "__main__":
    main()
