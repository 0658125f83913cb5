"""The n-step RNNs, and the LSTM's cell. Chainer builds its other cells from plain functions."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy

from ..builder import Unsupported
from ..recurrent import NStepRNN
from ..sizes import Size, Value
from .context import Context, converts

GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}  # Chainer's numbers for them, in ONNX's order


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


@converts("NStepRNN")
def _n_step(g: Context, f: NStepRNN, *inputs: Value) -> list[str]:
    states, xs, params = f.parts([g.cast(it, numpy.float32, it.dtype) for it in inputs])
    lengths, link = [x.sizes[0] for x in f.parts(inputs)[1]], f.link
    count, gates = link.direction, GATES.get(f.cell, (0,))
    options = {"hidden_size": link.out_size, "direction": ["forward", "bidirectional"][count - 1]}
    if f.cell == "GRU":
        options["linear_before_reset"] = 1
    elif f.cell != "LSTM":
        options["activations"] = [f.cell] * count

    # Each direction of each layer has a list of arrays: for the input's gates, then the state's.
    lists = list(itertools.batched(params, 2 * len(gates)))
    ws, bs = (itertools.batched(half, count) for half in itertools.batched(lists, len(lists) // 2))
    own, recurrent = list(gates), [len(gates) + it for it in gates]
    h, ends = _time_major(g, xs, lengths)
    finals = []
    for layer, (w, b) in enumerate(zip(ws, bs)):
        operands = _joined(g, w, own), _joined(g, w, recurrent), _joined(g, b, own + recurrent)
        first = (g.slice(it, 0, layer * count, (layer + 1) * count) for it in states)
        kind = f.cell if f.cell in GATES else "RNN"
        y, *last = g.op_with_outputs(1 + len(states), kind, h, *operands, ends, *first, **options)
        h = g.reshape(g.transpose(y, (0, 2, 1, 3)), 0, 0, -1)
        finals.append(last)
    ys = [g.take(h, i, 1) for i in range(len(xs))]
    if ends:
        ys = [g.slice_between(y, 0, (0, 0), length) for y, length in zip(ys, lengths)]
    outputs = *(g.op("Concat", *it, axis=0) for it in zip(*finals)), *ys
    return [g.cast(it, inputs[0].dtype, numpy.float32) for it in outputs]


def _joined(g: Context, directions: Sequence[Sequence[str]], order: list[int]) -> str:
    rows = (g.op("Concat", *(arrays[i] for i in order), axis=0) for arrays in directions)
    return g.stack(rows, 0)


def _time_major(g: Context, xs: Sequence[str], lengths: list[Size]) -> tuple[str, str]:
    """The sequences as one array, and their lengths if they had to be padded."""
    if len(set(lengths)) == 1:
        return g.stack(xs, 1), ""
    if g.opset < 11:
        raise Unsupported("sequences of several lengths need opset 11 or later")
    ends = g.shape(lengths)
    missing = g.op("Sub", g.reduce("ReduceMax", ends, [0], keepdims=True), ends)
    rows = g.constant([0, 0, 1, 0])  # at the end of the first axis
    padded = [g.op("Pad", x, g.op("Mul", g.take(missing, i, 0), rows)) for i, x in enumerate(xs)]
    return g.stack(padded, 1), g.cast(ends, numpy.int32)
