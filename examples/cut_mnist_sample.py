"""Rebuilds mnist_sample/ from the full set: python examples/cut_mnist_sample.py DIR"""

import gzip
import struct
import sys
from pathlib import Path

import mnist_data
import numpy as np

for split, per_class in (("train", 800), ("t10k", 200)):
    images, labels = (
        mnist_data.read_idx(mnist_data.find(Path(sys.argv[1]), f"{split}-{kind}", ndim), ndim)
        for kind, ndim in (("images", 3), ("labels", 1))
    )
    keep = np.sort(np.concatenate([np.flatnonzero(labels == c)[:per_class] for c in range(10)]))
    for kind, array in (("images", images[keep]), ("labels", labels[keep])):
        header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
        path = mnist_data.SAMPLE / f"{split}-{kind}-idx{array.ndim}-ubyte.gz"
        path.write_bytes(gzip.compress(header + array.tobytes(), mtime=0))
