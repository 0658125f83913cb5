"""Time, peak memory and error of converting large random layers, on 2,000 samples (POSIX)."""

import time
from concurrent.futures import ProcessPoolExecutor

import chainer.links as L
import numpy as np

from chainer_sharedlinear import SharedLinear, share_weights

from ..markdown_table import print_header, print_row
from .file_peers import peak_gigabytes

LAYERS = [(1000, 900, 10), (16384, 256, 2), (25088, 4096, 2), (25088, 4096, 8), (25088, 4096, 49)]


def convert(in_size: int, out_size: int, n: int) -> list[str]:
    np.random.seed(0)
    rng = np.random.default_rng(0)
    dense = L.Linear(in_size, out_size)
    # Like a hidden layer's output: 500 causes of falling strength, then a ReLU.
    causes = rng.standard_normal((2500, 500), "f") / np.arange(1, 501, dtype="f") ** 0.5
    x, new = np.split(np.maximum(causes @ rng.standard_normal((500, in_size), "f"), 0), [2000])
    start = time.perf_counter()
    links = [share_weights(dense, x, {dense: n}, progress=False)]
    seconds = time.perf_counter() - start
    peak = peak_gigabytes()

    links += [SharedLinear.from_linear(dense, x, n_shares=n, pattern=p) for p in ("tile", "repeat")]
    y = dense(new).array
    errors = (np.mean((link(new).array - y) ** 2) / y.var(0).mean() for link in links)
    return [f"{seconds:.0f}", f"{peak:.1f}", *(f"{error:.3f}" for error in errors)]


def main() -> None:
    title = "Cost, and squared error on new samples over the outputs' variance"
    print_header(title, "layer", "seconds", "peak memory, GB", "found", '`"tile"`', '`"repeat"`')
    for in_size, out_size, n in LAYERS:
        with ProcessPoolExecutor(1) as pool:  # a new process has a peak of its own
            cells = pool.submit(convert, in_size, out_size, n).result()
        print_row(f"{in_size} to {out_size}, n = {n}", *cells)


if __name__ == "__main__":
    main()
