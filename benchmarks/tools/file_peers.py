"""Ways to store a model in a small file, and how a benchmark measures a step's cost."""

import io
import resource
import sys
import tempfile
from typing import Any, NamedTuple
from unittest import mock

import chainer
import numpy as np

from chainer_sharedlinear import load_shared, save_shared
from chainer_sharedlinear.model.copying import clone


class Stored(NamedTuple):
    """A file's size, and the model that comes back from it."""

    size: int
    run: chainer.Link


def ours(small: chainer.Link, template: chainer.Link) -> Stored:
    file = io.BytesIO()
    save_shared(file, small)
    file.seek(0)
    return Stored(len(file.getvalue()), load_shared(file, template))


def int8(model: chainer.Link) -> Stored:
    """A byte for each weight and a scale for each row, in a compressed npz, and run in float32."""
    decoded, file = clone(model), io.BytesIO()
    stored: dict[str, Any] = {}
    for name, array in _arrays(decoded).items():
        stored[name] = array
        if array.ndim > 1:
            scales = abs(array).max(tuple(range(1, array.ndim)), keepdims=True).clip(1e-30) / 127
            stored[name], stored[f"{name}.scales"] = np.rint(array / scales).astype("i1"), scales
            array[...] = stored[name] * scales
    np.savez_compressed(file, **stored)
    return Stored(len(file.getvalue()), decoded)


def nncodec(model: chainer.Link, qp: int) -> Stored:
    """The reference coder of ISO/IEC 15938-17, which uses no samples. Four ``qp`` are one bit."""
    front_ends = dict.fromkeys(("nncodec.framework", "wandb"), mock.MagicMock())
    sys.modules.update(front_ends)  # they would import TensorFlow, and are not used
    from nncodec.nnc import compression

    decoded = clone(model)
    arrays = _arrays(decoded)
    with tempfile.TemporaryDirectory() as folder:
        stream = compression.compress(dict(arrays), f"{folder}/model", qp=qp, return_bitstream=True)
    for name, array in compression.decompress(stream).items():
        arrays[name][...] = array
    return Stored(len(stream), decoded)


def _arrays(model: chainer.Link) -> dict[str, np.ndarray]:
    """Each parameter once, named as in PyTorch. The peers get patterns and statistics for free."""
    paths = {id(param): (path, param.array) for path, param in model.namedparams()}.values()
    return {path[1:].replace("/", ".").replace(".W", ".weight"): array for path, array in paths}


def peak_gigabytes() -> float:
    """Of this process so far (POSIX)."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
