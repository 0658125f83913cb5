"""The layer as a differentiable function."""

from __future__ import annotations

import math
from typing import Any, Sequence

import chainer
import chainer.functions as F
from chainer.backend import get_array_module
from chainer.utils import type_check

from . import product
from .checks import check_operands, split_shape
from .pattern import Array, Pattern, PatternSpec, as_pattern


def shared_linear(
    x: chainer.Variable | Array,
    W: chainer.Variable | Array,
    b: chainer.Variable | Array | None = None,
    n_batch_axes: int = 1,
    *,
    pattern: PatternSpec = "tile",
) -> chainer.Variable:
    """Like ``F.linear``, but each column of ``W`` serves ``n`` inputs.

    With the default pattern, ``y = x.dot(xp.tile(W.T, (n, 1))) + b``.

    Args:
        x: Input. The axes after the first ``n_batch_axes`` hold one sample of ``n * k`` values.
            A 1-D input is a single sample.
        W: Weights of shape ``(out_size, k)``.
        b: Bias of shape ``(out_size,)``, or ``None``.
        n_batch_axes: How many leading axes of ``x`` the output keeps.
        pattern: The column of ``W`` that input ``j`` uses: ``j % k`` for ``"tile"``, ``j // n``
            for ``"repeat"``, or ``pattern[j]`` for an integer array.

    Example:
        >>> import numpy as np
        >>> x = np.array([[1, 2, 3, 4]], np.float32)
        >>> W = np.array([[1, 10]], np.float32)
        >>> shared_linear(x, W)  # (1 + 3) + (2 + 4) * 10
        variable([[64.]])
        >>> shared_linear(x, W, pattern="repeat")  # (1 + 2) + (3 + 4) * 10
        variable([[73.]])
    """
    node = SharedLinearFunction(pattern)
    node.n_batch_axes = n_batch_axes
    return node.apply((x, W) if b is None else (x, W, b))[0]


class SharedLinearFunction(chainer.FunctionNode):
    """The node behind :func:`shared_linear`. Apply it to ``(x, W)`` or ``(x, W, b)``, x 2-D."""

    # shared_linear sets this to pass an x of any shape, which saves two reshape nodes.
    n_batch_axes: int | None = None

    def __init__(self, pattern: PatternSpec = "tile") -> None:
        self.pattern = as_pattern(pattern)

    def check_type_forward(self, in_types: Any) -> None:
        if not 2 <= len(in_types) <= 3:
            raise type_check.InvalidType("inputs x, W and perhaps b", f"{len(in_types)} inputs")
        operands = in_types if type_check.in_light_mode() else map(type_check.eval, in_types)
        check_operands(*operands)

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        x, W = inputs[:2]
        batch_shape, width = split_shape(x.shape, self.n_batch_axes)
        out_size, k = W.shape
        # Checked here, not with the types, since users can turn that check off.
        if not (width and k and width % k == 0):
            raise type_check.InvalidType(
                f"the width of x is a positive multiple of W.shape[1], {k}",
                f"x of shape {x.shape} has width {width}",
            )
        self.pattern.check(k, width // k)
        self.retain_inputs((0, 1))
        rows = x.reshape(math.prod(batch_shape), width)
        y, self._folded = product.forward(get_array_module(x), self.pattern, rows, *inputs[1:])
        return (y.reshape(*batch_shape, out_size),)

    def backward(
        self, indexes: tuple[int, ...], grad_outputs: tuple[chainer.Variable]
    ) -> Sequence[chainer.Variable]:
        node = SharedLinearGrad(self.pattern, self.n_batch_axes, indexes)
        (gy,) = grad_outputs
        # Double backward and static_graph record the step, so they need it in the graph.
        if chainer.config.enable_backprop or chainer.config.schedule_func is not None:
            return node.apply((*self.get_retained_inputs(), gy))
        arrays = self.inputs[0].data, self.inputs[1].data, gy.array
        return [chainer.Variable(grad) for grad in node.forward(arrays, self._folded)]


class SharedLinearGrad(chainer.FunctionNode):
    """Maps ``(x, W, gy)`` to those of ``(gx, gW, gb)`` that ``wanted`` names."""

    def __init__(self, pattern: Pattern, n_batch_axes: int | None, wanted: tuple[int, ...]) -> None:
        self.pattern = pattern
        self.n_batch_axes = n_batch_axes
        self.wanted = wanted

    def forward(self, inputs: tuple[Array, ...], folded: Array | None = None) -> tuple[Array, ...]:
        self.retain_inputs((0, 1, 2))
        x, W, gy = inputs
        batch_shape, width = split_shape(x.shape, self.n_batch_axes)
        batch = math.prod(batch_shape)
        rows, gy = x.reshape(batch, width), gy.reshape(batch, len(W))
        xp = get_array_module(x)
        grads = product.backward(xp, self.pattern, rows, W, gy, self.wanted, folded)
        if 0 in self.wanted:
            grads[0] = grads[0].reshape(x.shape)
        return tuple(grads)

    def backward(
        self, indexes: tuple[int, ...], grad_outputs: tuple[chainer.Variable | None, ...]
    ) -> list[chainer.Variable | None]:
        # y is linear in each of x and W, so these are the layer and its gradients once more.
        x, W, gy = self.get_retained_inputs()
        ggx, ggW, ggb = map(dict(zip(self.wanted, grad_outputs)).get, range(3))
        axes = self.n_batch_axes or 1
        grads: list[chainer.Variable | None] = [None, None, None]
        if 0 in indexes and ggW is not None:
            (grads[0],) = SharedLinearGrad(self.pattern, axes, (0,)).apply((x, ggW, gy))
        if 1 in indexes and ggx is not None:
            (grads[1],) = SharedLinearGrad(self.pattern, axes, (1,)).apply((ggx, W, gy))
        if 2 in indexes:
            terms = [
                shared_linear(a, M, None, axes, pattern=self.pattern)
                for a, M in ((ggx, W), (x, ggW))
                if a is not None and M is not None
            ]
            if ggb is not None:
                terms.append(F.broadcast_to(ggb, gy.shape))
            grads[2] = sum(terms[1:], terms[0]) if terms else None
        return grads
