"""Inputs, models and checks that several test files use."""

import copy
import importlib.util
import io
import pickle
import re
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential
from reference import assert_close, columns, host, randn

from chainer_sharedlinear import save_shared, shared_linear
from chainer_sharedlinear.function import apply_layer
from chainer_sharedlinear.layout import Layout
from chainer_sharedlinear.pattern import as_pattern


def correlated(count, width, dtype="float32"):
    """Inputs like a hidden layer's: positive, and driven by a few causes."""
    mix = np.random.default_rng(0).normal(size=(width, width)) / np.arange(1, width + 1)[:, None]
    return np.maximum(randn(count, width) @ mix + 0.5, 0).astype(dtype)


def error(link, dense, x):
    want = dense(x).array
    return np.mean((link(x).array - want) ** 2) / want.var(0).mean()


COPIES = {
    "share": lambda link: link.copy(),
    "copy": lambda link: link.copy("copy"),
    "init": lambda link: link.copy("init"),
    "deepcopy": copy.deepcopy,
    "pickle": lambda link: pickle.loads(pickle.dumps(link)),
    "Sequential": lambda link: chainer.Sequential(link).copy("copy")[0],
    "repeat": lambda link: link.repeat(2, "copy")[1],
}


def needs(module):
    reason = f"needs {module}, which has no build for Python 3.15 yet"
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=reason)


def hdf5_case(*values):
    return pytest.param(*values, marks=needs("h5py"))


ROOT = Path(__file__).parent.parent


def snippets(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


class Static(chainer.Chain):
    def __init__(self, link, axes):
        super().__init__()
        self.axes = axes
        with self.init_scope():
            self.link = link

    @chainer.static_graph
    def forward(self, x):
        return self.link(x, self.axes)


def check_against_formula(device, x, W, b, pattern, axes=1, layout=lambda a: a, n=None):
    """Compare y and all gradients with float64 products on the full matrix. With n, as a link."""
    width = int(np.prod(x.shape[axes:]))
    cols = columns(pattern, width, n or width // W.shape[1])
    gy = randn(*x.shape[:axes], len(W), dtype=x.dtype)
    x2, gy2 = x.reshape(-1, width).astype("d"), gy.reshape(-1, len(W)).astype("d")
    full = W.astype("d")[:, cols]
    expected_y = x2 @ full.T + (0 if b is None else b)
    gW = np.zeros(W.shape[::-1])
    np.add.at(gW, cols, x2.T @ gy2)
    expected = [(gy2 @ full).reshape(x.shape), gW.T, gy2.sum(0)]

    given = [a for a in (x, W, b) if a is not None]
    inputs = [chainer.Variable(layout(device.send(a.copy()))) for a in given]
    coarsest = min(x.dtype, W.dtype, key=lambda dtype: dtype.itemsize)
    for backprop in (False, True):
        with chainer.using_config("enable_backprop", backprop):
            if n is None:
                y = shared_linear(*inputs, n_batch_axes=axes, pattern=pattern)
            else:
                sharing = Layout(width, n, as_pattern(pattern))
                y = apply_layer(*[*inputs, None][:3], axes, sharing)
        assert y.dtype == x.dtype and y.requires_grad
        assert_close(y, expected_y.reshape(gy.shape))
    for as_graph in (False, True):
        seed = [chainer.Variable(layout(device.send(gy)))]
        grads = chainer.grad([y], inputs, seed, enable_double_backprop=as_graph)
        for grad, variable, want in zip(grads, inputs, expected):
            assert grad.dtype == variable.dtype
            assert_close(grad, want, coarsest)
            assert grad.array.flags.c_contiguous and host(grad).flags.writeable
            for other in (*inputs, *seed):
                assert not device.xp.may_share_memory(grad.array, other.array)
    for variable, before in zip(inputs, given):
        np.testing.assert_array_equal(host(variable), before)


UNEVEN = [(1, 7, 2), (0, 7, 3), (5, 10, 9), (5, 127, 2), (3, 31, 8), (300, 13, 3), (300, 101, 2)]
# Batch, width, outputs and n at which a GPU pads some of the products' sizes.
ODD = [
    (1, 7, 1, 2),
    (9, 33, 13, 3),
    (16, 35, 8, 4),
    (5, 64, 3, 4),
    (8, 50, 16, 17),
    (37, 10, 24, 9),
]


def read_only(a):
    if isinstance(a, np.ndarray):
        a.flags.writeable = False
    return a


LAYOUTS = {
    "contiguous": lambda a: a,
    "transposed": lambda a: a.T.copy().T,
    "strided": lambda a: a.repeat(2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "read-only": read_only,
}


def saved(model):
    file = io.BytesIO()
    save_shared(file, model)
    file.seek(0)
    return file


def tied_language_model():
    model = Sequential(L.EmbedID(200, 32), F.tanh, L.Linear(32, 200))
    model[2].W.array = model[0].W.array
    return model
