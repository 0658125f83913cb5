"""The LSTM's cell. Chainer builds its other RNNs from plain functions, step by step."""

from typing import Any

import numpy

from ..sizes import Value
from .context import Context, converts


@converts("LSTM")
def _lstm(g: Context, f: Any, state: Value, x: Value) -> list[str]:
    (rows, size, *rest), batch = state.shape, x.shape[0]
    dtype = numpy.promote_types(x.dtype, numpy.float32)
    gates = g.reshape(g.cast(x, dtype, x.dtype), 0, size, 4, *rest)
    a, i, forget, o = (g.op("Sigmoid" if n else "Tanh", g.take(gates, n, 2)) for n in range(4))
    c, before = g.op("Mul", a, i), g.cast(state, dtype, state.dtype)
    # L.LSTM starts from zeros of the batch's size. Left out, they cannot fix that size.
    is_zero = (
        state in g.constants and state not in g.parameters.arrays and not g.constants[state].any()
    )
    if not is_zero:
        active = before if rows == batch else g.slice(before, 0, 0, batch)
        c = g.op("Add", c, g.op("Mul", forget, active))
    h = g.op("Mul", o, g.op("Tanh", c))
    if rows > batch:  # the sequences that have ended keep their state
        c = g.op("Concat", c, g.slice(before, 0, batch), axis=0)
    return [g.cast(it, x.dtype, dtype) for it in (c, h)]
