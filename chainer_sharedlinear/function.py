"""The layer as a differentiable function."""

from collections.abc import Sequence
from typing import Any

import chainer
import chainer.functions as F
from chainer import Variable, config
from chainer.utils.type_check import InvalidType

from .checks import Array, split_shape
from .compute import can_run_now, plan_for
from .internals import call_modes, new_variable, record
from .layout import Layout
from .pattern import Pattern, PatternSpec, as_pattern
from .weights import pattern_for


def shared_linear(
    x: Variable | Array,
    W: Variable | Array,
    b: Variable | Array | None = None,
    n_batch_axes: int = 1,
    *,
    pattern: PatternSpec | None = None,
) -> Variable:
    """Like ``F.linear``, but each column of ``W`` serves ``n`` inputs.

    With ``"tile"``, ``y = x.dot(xp.tile(W.T, (n, 1))) + b``.

    Args:
        x: Input. The axes after the first ``n_batch_axes`` hold one sample of ``n * k`` values.
            A 1-D input is a single sample.
        W: Weights of shape ``(out_size, k)``.
        b: Bias of shape ``(out_size,)``, or ``None``.
        n_batch_axes: How many leading axes of ``x`` the output keeps.
        pattern: The column of ``W`` that input ``j`` uses: ``j % k`` for ``"tile"``, ``j // n``
            for ``"repeat"``, or ``pattern[j]`` for an integer array. By default it is that of
            ``W`` if that is a ``SharedLinear``'s, and else ``"tile"``.

    Example:
        >>> import numpy as np
        >>> x = np.array([[1, 2, 3, 4]], np.float32)
        >>> W = np.array([[1, 10]], np.float32)
        >>> shared_linear(x, W)  # (1 + 3) + (2 + 4) * 10
        variable([[64.]])
        >>> shared_linear(x, W, pattern="repeat")  # (1 + 2) + (3 + 4) * 10
        variable([[73.]])
    """
    return apply_layer(x, W, b, n_batch_axes, _sharing(x, W, n_batch_axes, pattern))


def _sharing(x: Any, W: Any, axes: int | None, spec: PatternSpec | None) -> Layout | Pattern:
    """A link's ``W`` brings its layout, unless the call has another pattern or another width."""
    pattern, own = pattern_for(W, spec)
    return own if own and split_shape(x.shape, axes)[1] == own.in_size else pattern


def apply_layer(
    x: Variable | Array,
    W: Variable | Array,
    b: Variable | Array | None,
    n_batch_axes: int,
    sharing: Layout | Pattern,
) -> Variable:
    """The layer under a link's layout, or under the one that a pattern and the shapes imply."""
    inputs = (x, W) if b is None else (x, W, b)
    training, watched = call_modes()
    arrays, requires_grad = [], False
    for v in inputs:
        if isinstance(v, Variable):
            v, requires_grad = v.array, requires_grad or v.requires_grad
        arrays.append(v)
    if watched or not can_run_now(*arrays):
        node = SharedLinearFunction()
        node.sharing, node.n_batch_axes = sharing, n_batch_axes
        return node.apply(inputs)[0]

    # The same as applying the node, for less than half the cost.
    layout = _layout_for(sharing, arrays, n_batch_axes)
    plan = plan_for(layout, n_batch_axes, training, *arrays)
    array, kept = plan.forward(layout, *arrays)
    y = new_variable(array, requires_grad=requires_grad, is_chainerx_array=False)
    if training:
        node = SharedLinearFunction.__new__(SharedLinearFunction)
        node.n_batch_axes, node.layout, node.plan, node.kept = n_batch_axes, layout, plan, kept
        record(node, inputs, y)
    return y


def _layout_for(sharing: Layout | Pattern, arrays: Sequence[Array], axes: int | None) -> Layout:
    if isinstance(sharing, Layout):
        return sharing
    return Layout.implied(arrays[0].shape, arrays[1].shape, axes, sharing)


class SharedLinearFunction(chainer.FunctionNode):
    """The node behind :func:`shared_linear`. Apply it to ``(x, W)`` or ``(x, W, b)``, x 2-D."""

    # apply_layer sets these. It passes an x of any shape, which saves two reshape nodes.
    n_batch_axes: int | None = None
    sharing: Layout | Pattern | None = None

    def __init__(self, pattern: PatternSpec | None = None) -> None:
        self.pattern = None if pattern is None else as_pattern(pattern)

    def apply(self, inputs: Sequence[Variable | Array]) -> tuple[Variable]:
        if not 2 <= len(inputs) <= 3:
            raise InvalidType("inputs x, W and perhaps b", f"{len(inputs)} inputs")
        if self.sharing is None:
            self.sharing = _sharing(inputs[0], inputs[1], self.n_batch_axes, self.pattern)
        return super().apply(inputs)

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array]:
        assert self.sharing is not None
        self.retain_inputs((0, 1))
        self.layout = layout = _layout_for(self.sharing, inputs, self.n_batch_axes)
        self.plan = plan_for(layout, self.n_batch_axes, config.enable_backprop, *inputs)
        self.plan.ops.check_arrays(inputs)
        y, self.kept = self.plan.forward(layout, *inputs)
        return (y,)

    def backward(
        self, indexes: tuple[int, ...], grad_outputs: tuple[Variable]
    ) -> Sequence[Variable]:
        (gy,) = grad_outputs
        # Double backward and static_graph record this step, so they need it to be a node.
        if config.enable_backprop or config.schedule_func is not None:
            node = SharedLinearGrad(self.layout, self.n_batch_axes or 1, indexes)
            return node.apply((*self.get_retained_inputs(), gy))
        x, W = self.inputs[0].data, self.inputs[1].data
        grads = self.plan.backward(self.layout, x, W, gy.array, indexes, self.kept)
        return [new_variable(grad, is_chainerx_array=False) for grad in grads]


class SharedLinearGrad(chainer.FunctionNode):
    """Maps ``(x, W, gy)`` to those of ``(gx, gW, gb)`` that ``wanted`` names."""

    def __init__(self, layout: Layout, n_batch_axes: int, wanted: tuple[int, ...]) -> None:
        self.layout = layout
        self.n_batch_axes = n_batch_axes
        self.wanted = wanted

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        self.retain_inputs((0, 1, 2))
        x, W, gy = inputs
        plan = plan_for(self.layout, self.n_batch_axes, True, x, W)
        return tuple(plan.backward(self.layout, x, W, gy, self.wanted, []))

    def backward(
        self, indexes: tuple[int, ...], grad_outputs: tuple[Variable | None, ...]
    ) -> list[Variable | None]:
        # y is linear in each of x and W, so these are the layer and its gradients once more.
        x, W, gy = self.get_retained_inputs()
        ggx, ggW, ggb = map(dict(zip(self.wanted, grad_outputs)).get, range(3))
        axes = self.n_batch_axes
        grads: list[Variable | None] = [None, None, None]
        if 0 in indexes and ggW is not None:
            (grads[0],) = SharedLinearGrad(self.layout, axes, (0,)).apply((x, ggW, gy))
        if 1 in indexes and ggx is not None:
            (grads[1],) = SharedLinearGrad(self.layout, axes, (1,)).apply((ggx, W, gy))
        if 2 in indexes:
            terms = [
                apply_layer(a, M, None, axes, self.layout)
                for a, M in ((ggx, W), (x, ggW))
                if a is not None and M is not None
            ]
            if ggb is not None:
                terms.append(F.broadcast_to(ggb, gy.shape))
            grads[2] = sum(terms[1:], terms[0]) if terms else None
        return grads
