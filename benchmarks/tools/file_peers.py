"""The usual ways to make a model's file smaller, and how a benchmark measures a step's cost."""

from __future__ import annotations

import io
import logging
import resource
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, Callable, NamedTuple

import chainer
import numpy as np

from chainer_sharedlinear import load_shared, save_shared
from chainer_sharedlinear.onnx import export


class Stored(NamedTuple):
    """A file's size, and the model that comes back from it."""

    size: int
    run: Callable[..., Any]


def ours(small: chainer.Link, template: chainer.Link) -> Stored:
    file = io.BytesIO()
    save_shared(file, small)
    file.seek(0)
    return Stored(len(file.getvalue()), load_shared(file, template))


def compressed(model: chainer.Link) -> Stored:
    file = io.BytesIO()
    chainer.serializers.save_npz(file, model)
    return Stored(len(file.getvalue()), model)


def float16(model: chainer.Link) -> Stored:
    """Parameters rounded to float16 for ``save_npz``, and run in float32."""
    half = model.copy("copy")
    half.cleargrads()
    for param in half.params():
        param.array = param.array.astype(np.float16)
    size = compressed(half).size
    for param in half.params():
        param.array = param.array.astype(np.float32)
    return Stored(size, half)


def int8(model: chainer.Link, *example: np.ndarray) -> Stored:
    """onnxruntime's ``quantize_dynamic``, per channel, run on batches of the example's size."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the file fixes a batch size")
        full, small = Path(folder, "full.onnx"), Path(folder, "small.onnx")
        export(model, example, full)
        quantize_dynamic(full, small, per_channel=True)
        data = small.read_bytes()
    session, rows = onnxruntime.InferenceSession(data), len(example[0])

    def run(*x: np.ndarray) -> np.ndarray:
        batches = zip(*(part.reshape(-1, rows, *part.shape[1:]) for part in x))
        names = [value.name for value in session.get_inputs()]
        return np.concatenate([session.run(None, dict(zip(names, it)))[0] for it in batches])

    return Stored(len(data), run)


def peak_gigabytes() -> float:
    """Of this process so far (POSIX)."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
