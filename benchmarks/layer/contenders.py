"""Every way to run the layer that speed.py compares."""

import time
from collections.abc import Callable
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np

from chainer_sharedlinear import SharedLinear, shared_linear

from .cases import Case

type Device = Any  # a chainer.backend.Device


class Contender:
    """Inference and a training step (forward and all gradients) on one case's data."""

    device: Device

    def infer(self) -> object:
        raise NotImplementedError

    def step(self) -> list[Any]:
        """Return y and the gradients of x, W and b."""
        raise NotImplementedError

    def results(self) -> list[Any]:
        """What ``step`` returns, as arrays on the device."""
        return [chainer.as_array(a) for a in self.step()]

    def synchronize(self) -> None:
        if self.device.xp is not np:
            self.device.device.synchronize()

    def seconds(self, mode: str, calls: int) -> float:
        """The mean time of ``calls`` calls to ``infer`` or ``step``."""
        run = getattr(self, mode)
        with chainer.using_config("enable_backprop", mode == "step"):
            self.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            self.synchronize()
            return (time.perf_counter() - start) / calls


class InChainer(Contender):
    def __init__(self, device: Device, infer: Callable[[], Any], leaves: list[Any], gy: Any):
        self.device, self.forward, self.leaves, self.gy = device, infer, leaves, gy

    def infer(self) -> object:
        return self.forward()

    def step(self) -> list[Any]:
        y = self.forward()
        y.grad = self.gy
        y.backward()
        grads = [leaf.grad for leaf in self.leaves]
        for leaf in self.leaves:
            leaf.cleargrad()
        return [y, *grads]


class Call(Contender):
    """Any one operation, timed as a step."""

    def __init__(self, device: Device, run: Callable[[], object]) -> None:
        self.device, self.run = device, run

    def step(self) -> list[Any]:
        return [self.run()]


class Products(Contender):
    """The bare matrix products on an input that is already folded, with no bias."""

    def __init__(self, case: Case, device: Device) -> None:
        x, W, _, gy = case.arrays(device.xp)
        x, gy = x.reshape(case.batch, -1)[:, : case.k], gy.reshape(case.batch, -1)
        dtype = np.promote_types(case.dtype, "float32") if device.xp is np else case.dtype
        self.device = device
        self.x, self.W, self.gy = (device.xp.array(a, dtype) for a in (x, W, gy))

    @staticmethod
    def product(a: Any, b: Any) -> Any:
        return a.dot(b) if len(b) == 1 else a @ b  # NumPy's faster call for each

    def infer(self) -> object:
        return self.product(self.x, self.W.T)

    def step(self) -> list[Any]:
        return [self.infer(), self.product(self.gy, self.W), self.product(self.gy.T, self.x)]


class Floor(Products):
    """Those products, plus one read of ``x`` and one write of a new ``gx``, on one core."""

    def __init__(self, case: Case, device: Device) -> None:
        super().__init__(case, device)
        whole = case.arrays()[0].view("u1")
        self.whole = whole if case.n > 1 else whole.ravel()[:1]  # the products then do both

    def infer(self) -> object:
        self.whole.max()
        return super().infer()

    def step(self) -> list[Any]:
        return [*super().step(), np.full_like(self.whole, 1)]


def folder(case: Case, order: Any, sum: Callable[..., Any], pad: Callable[..., Any]) -> Callable:
    """The fold as a user would write it, in Chainer or PyTorch. ``pad`` appends some zeros."""
    rows, n, k = case.batch, case.n, case.k
    missing = n * k - case.in_size

    def fold(x: Any) -> Any:
        x = pad(x, missing) if missing else x
        if case.pattern == "repeat":
            return sum(x.reshape(rows, k, n), 2)
        return sum((x if case.pattern == "tile" else x[..., order]).reshape(rows, n, k), 1)

    return fold


def tile_order(case: Case) -> np.ndarray:
    """The order of the padded inputs that turns the case's pattern into "tile"."""
    padding = np.arange(case.k).repeat(case.n - np.bincount(case.columns()))
    return np.r_[case.columns(), padding].argsort(kind="stable").reshape(case.k, case.n).T.ravel()


def append_zeros(x: chainer.Variable, count: int) -> chainer.Variable:
    return F.concat((x, x.xp.zeros((*x.shape[:-1], count), x.dtype)), -1)


def chainer_contenders(case: Case, device: Device) -> dict[str, Contender]:
    x, W, b, gy = case.arrays(device.xp)
    x, W, b = map(chainer.Variable, (x, W, b))
    axes, columns = case.ndim - 1, device.send(case.columns())
    pattern: Any = case.columns() if case.pattern == "array" else case.pattern
    with chainer.using_config("dtype", case.dtype):
        link: Any = SharedLinear(case.in_size, case.out_size, n_shares=case.n, pattern=pattern)
        dense = L.Linear(case.out_size)
    for layer, weights in ((link, W.array), (dense, W.array.take(columns, axis=1))):
        layer.to_device(device)
        layer.W.array, layer.b.array = weights, b.array
        layer.cleargrads()

    tile = {
        "tile": lambda: F.tile(W, (1, case.n)),
        "repeat": lambda: F.repeat(W, case.n, axis=1),
        "array": lambda: W[:, columns],
    }[case.pattern]
    fold = folder(case, device.send(tile_order(case)), F.sum, append_zeros)

    def tiling() -> Any:
        full = tile()
        return F.linear(x, full[:, : case.in_size] if full.size > dense.W.size else full, b, axes)

    def clever() -> Any:
        y = F.linear(fold(x), W, b)
        return y if axes == 1 else y.reshape(gy.shape)

    own = link.W if case.in_size % case.n else W  # only a link's W knows an uneven width
    forwards = {
        "link": (lambda: link(x, axes), link.W, link.b),
        "function": (lambda: shared_linear(x, own, b, axes, pattern=pattern), own, b),
        "L.Linear": (lambda: dense(x, axes), dense.W, dense.b),
        "tiling": (tiling, W, b),
        "F.sum": (clever, W, b),
    }
    return {name: InChainer(device, f, [x, *params], gy) for name, (f, *params) in forwards.items()}
