"""The shapes that speed.py times, and their data."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    batch: int
    in_size: int
    out_size: int
    n: int
    dtype: str = "float32"
    pattern: str = "tile"  # or "repeat", or "array" for a random one
    ndim: int = 2  # a 3-D input has two batch axes

    def __str__(self) -> str:
        extras = [self.dtype] * (self.dtype != "float32")
        extras += [self.pattern] * (self.pattern != "tile") + ["3-D"] * (self.ndim == 3)
        return ", ".join([f"{self.batch}, {self.in_size} to {self.out_size}, n={self.n}", *extras])

    @property
    def k(self) -> int:
        return math.ceil(self.in_size / self.n)

    def columns(self) -> np.ndarray:
        j = np.arange(self.in_size)
        if self.pattern == "array":
            return np.random.default_rng(0).permutation(j % self.k)
        return j % self.k if self.pattern == "tile" else j // self.n

    def arrays(self, xp: Any = np) -> list[Any]:
        """x, W, b and the gradient of y."""
        first = math.gcd(self.batch, 4)
        batch = (self.batch,) if self.ndim == 2 else (first, self.batch // first)
        shapes = [
            (*batch, self.in_size),
            (self.out_size, self.k),
            (self.out_size,),
            (*batch, self.out_size),
        ]
        rng = xp.random.default_rng(0)
        return [(rng.random(shape, np.float32) - 0.5).astype(self.dtype) for shape in shapes]


MLP = Case(100, 1000, 900, 10)
MEMORY = Case(64, 25088, 4096, 49)
WIDE = Case(1024, 16384, 128, 8)
CUBE = Case(8192, 8192, 8192, 8)
SWEEP = [Case(256, 2048, 1024, 2**i) for i in range(8)]
NAMED = [
    MLP,
    MLP._replace(pattern="repeat"),
    MLP._replace(pattern="array"),
    MLP._replace(dtype="float16"),
    MLP._replace(dtype="float64"),
    MLP._replace(ndim=3),
    MLP._replace(n=1),
    MLP._replace(batch=1),
    Case(1, 64, 10, 4),
    Case(4096, 1024, 1, 8),
    Case(8192, 512, 2, 2),
    Case(8192, 1024, 1024, 128),
    Case(1024, 4096, 4096, 8),
    Case(2048, 2048, 2048, 2),
    Case(1024, 4096, 64, 32, pattern="repeat"),
    Case(1024, 4095, 64, 32, pattern="repeat"),
    Case(18, 6615, 8, 27, pattern="array"),
    WIDE,
    MEMORY,
    MEMORY._replace(batch=256),
]
NAMED_ON_GPU = [
    MLP,
    MLP._replace(dtype="float16"),
    CUBE,
    CUBE._replace(dtype="float16"),
    Case(8192, 4096, 4096, 3, "float16"),
    Case(16384, 3072, 768, 5, "float16"),
    Case(16384, 16384, 256, 16),
    Case(65536, 4096, 1, 2),
]


def draw(seed: int, on_gpu: bool = False) -> Iterator[Case]:
    """Log-uniform random cases, small enough that the dense layer can be timed too."""
    rng = np.random.default_rng(seed)
    least, most = (1, 64, 1, 1), (8192, 25088, 4096, 128)
    if on_gpu:
        least, most = (64, 512, 1, 2), (65536, 32768, 16384, 128)
    while True:
        batch, width, out_size, n = map(round, np.exp(rng.uniform(np.log(least), np.log(most))))
        n = min(n, width)
        case = Case(
            batch,
            math.ceil(width / n) * n if rng.random() < 0.5 else width,  # which n rarely divides
            out_size,
            n,
            dtype=str(rng.choice(["float32", "float64", "float16"], p=[0.7, 0.15, 0.15])),
            pattern=str(rng.choice(["tile", "repeat", "array"], p=[0.5, 0.25, 0.25])),
            ndim=int(rng.choice([2, 3], p=[0.75, 0.25])),
        )
        work, size = (6e11, 3e8) if on_gpu else (1e10, 3e7)
        if case.dtype == "float16" and not on_gpu:
            work = 2e7  # NumPy has no BLAS for it
        if batch * width * out_size < work and max(batch, out_size) * width < size:
            yield case
