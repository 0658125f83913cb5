"""The layer by its definition, written without the package's help, and shared test tools."""

import math

import chainer
import chainer.links as L
import numpy as np
from chainer.initializers import Constant

from chainer_sharedlinear import SharedLinear

TOLERANCE = {"float16": 5e-3, "float32": 2e-5, "float64": 1e-12}


def host(a):
    return chainer.get_device("@numpy").send(chainer.as_array(a))


def randn(*shape, dtype="float32"):
    return np.random.standard_normal(shape).astype(dtype)


def make_pattern(kind, width, n, seed=1):
    return np.random.default_rng(seed).permutation(width) // n if kind == "array" else kind


def columns(pattern, width, n):
    if not isinstance(pattern, str):
        return np.asarray(pattern)
    return np.array(
        [j % math.ceil(width / n) if pattern == "tile" else j // n for j in range(width)]
    )


def make_link(kind, width=12, out_size=5, n=3, lazy=False, **kwargs):
    kwargs.setdefault("initial_bias", chainer.initializers.Normal(1))
    pattern = make_pattern(kind, width, n)
    return SharedLinear(None if lazy else width, out_size, n_shares=n, pattern=pattern, **kwargs)


def dense_twin(link):
    """An L.Linear that holds the link's tiled weights."""
    W = host(link.W)[:, columns(link.pattern, link.in_size, link.n_shares)]
    b = None if link.b is None else Constant(host(link.b), link.b.dtype)
    return L.Linear(*W.shape[::-1], b is None, Constant(W, W.dtype), b).to_device(link.device)


def sum_copies(dense_grad, link):
    """A shared weight's gradient is the sum of its copies' gradients."""
    total = np.zeros(link.W.shape[::-1])
    np.add.at(total, columns(link.pattern, link.in_size, link.n_shares), host(dense_grad).T)
    return total.T


def assert_close(actual, expected, dtype=None):
    actual, expected = host(actual), host(expected)
    assert actual.shape == expected.shape
    tolerance = TOLERANCE[str(dtype or actual.dtype)]
    scale = max(1.0, float(np.abs(expected).max(initial=0)))
    np.testing.assert_allclose(actual, expected, 0, tolerance * scale, equal_nan=False)


def step(link, x, *args, call=None):
    """Run forward and backward, and return y and gx. The gradient of y depends on its shape."""
    x = chainer.Variable(link.device.send(x))
    y = (call or link)(x, *args)
    y.grad = link.device.send(np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype))
    link.cleargrads()
    y.backward()
    return y.array, x.grad


def assert_acts_as_dense(link, x, *args, call=None):
    y, gx = step(link, x, *args, call=call)
    dense = dense_twin(link)
    dense_y, dense_gx = step(dense, np.ascontiguousarray(x), *args)
    assert_close(y, dense_y)
    assert_close(gx, dense_gx)
    assert_close(link.W.grad, sum_copies(dense.W.grad, link))
    if link.b is not None:
        assert_close(link.b.grad, dense.b.grad)


def state(link):
    """Everything that a saved file would hold, in a form that == compares exactly."""
    saved = chainer.serializers.npz.serialize(link)
    return {key: (value.dtype, value.tolist()) for key, value in saved.items()}


def squared_error(ours, theirs):
    """The default error for two matrices, which may be masked: the worse of its two readings."""
    centred = (y - y.mean(1, keepdims=True) for y in (ours, theirs))
    return max(np.mean(((a - b) ** 2).mean(0) / b.var(0)) for a, b in ((ours, theirs), centred))
