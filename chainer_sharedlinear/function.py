"""The layer as a differentiable function."""

from __future__ import annotations

from typing import Any, Sequence

import chainer
import chainer.functions as F
from chainer import config
from chainer.utils import type_check

from .checks import Array, check_operands
from .compute import Product, can_run_now
from .internals import new_variable
from .pattern import Pattern, PatternSpec, as_pattern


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
    inputs = (x, W) if b is None else (x, W, b)
    if not config.enable_backprop and not _is_watched():
        # A node would go unrecorded, yet take half the time of a small call.
        arrays = [v.array if isinstance(v, chainer.Variable) else v for v in inputs]
        if can_run_now(arrays):
            if config.type_check:
                check_operands(*arrays)
            product = Product(arrays, as_pattern(pattern), n_batch_axes, False)
            return new_variable(product.forward(*arrays), requires_grad=_any_requires_grad(inputs))
    node = SharedLinearFunction(pattern)
    node.n_batch_axes = n_batch_axes
    return node.apply(inputs)[0]


def _is_watched() -> bool:
    """Whether a function hook, debug mode or ``static_graph`` wants to see every node."""
    return bool(chainer.get_function_hooks() or config.debug or config.schedule_func is not None)


def _any_requires_grad(inputs: Sequence[object]) -> bool:
    return any(isinstance(v, chainer.Variable) and v.requires_grad for v in inputs)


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
        self.retain_inputs((0, 1))
        self.product = Product(inputs, self.pattern, self.n_batch_axes, config.enable_backprop)
        return (self.product.forward(*inputs),)

    def backward(
        self, indexes: tuple[int, ...], grad_outputs: tuple[chainer.Variable]
    ) -> Sequence[chainer.Variable]:
        (gy,) = grad_outputs
        # Double backward and static_graph record this step, so they need it to be a node.
        if config.enable_backprop or config.schedule_func is not None:
            node = SharedLinearGrad(self.pattern, self.n_batch_axes or 1, indexes)
            return node.apply((*self.get_retained_inputs(), gy))
        grads = self.product.backward(self.inputs[0].data, self.inputs[1].data, gy.array, indexes)
        return [new_variable(grad) for grad in grads]


class SharedLinearGrad(chainer.FunctionNode):
    """Maps ``(x, W, gy)`` to those of ``(gx, gW, gb)`` that ``wanted`` names."""

    def __init__(self, pattern: Pattern, n_batch_axes: int, wanted: tuple[int, ...]) -> None:
        self.pattern = pattern
        self.n_batch_axes = n_batch_axes
        self.wanted = wanted

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        self.retain_inputs((0, 1, 2))
        x, W, gy = inputs
        product = Product(inputs, self.pattern, self.n_batch_axes, training=True)
        return tuple(product.backward(x, W, gy, self.wanted))

    def backward(
        self, indexes: tuple[int, ...], grad_outputs: tuple[chainer.Variable | None, ...]
    ) -> list[chainer.Variable | None]:
        # y is linear in each of x and W, so these are the layer and its gradients once more.
        x, W, gy = self.get_retained_inputs()
        ggx, ggW, ggb = map(dict(zip(self.wanted, grad_outputs)).get, range(3))
        axes = self.n_batch_axes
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
