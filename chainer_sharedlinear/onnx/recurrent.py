"""Makes an n-step RNN one step of a trace, where Chainer would show each step of its loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import chainer
import chainer.links as L
import numpy

from .. import internals

CELLS = {
    "LSTM": (L.NStepLSTM, L.NStepBiLSTM),
    "GRU": (L.NStepGRU, L.NStepBiGRU),
    "Tanh": (L.NStepRNNTanh, L.NStepBiRNNTanh),
    "Relu": (L.NStepRNNReLU, L.NStepBiRNNReLU),
}


class NStepRNN(chainer.FunctionNode):
    """Its inputs are the states, the sequences, all weights and all biases, in that order."""

    def __init__(self, link: chainer.Link, cell: str, sequences: int, run: Callable) -> None:
        self.link, self.cell, self.sequences, self.run = link, cell, sequences, run

    def parts[T](self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The states, the sequences, and the rest."""
        states, end = self.link.n_cells, self.link.n_cells + self.sequences
        return inputs[:states], inputs[states:end], inputs[end:]

    def forward(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        states, xs, _ = self.parts(list(map(chainer.Variable, inputs)))
        with chainer.no_backprop_mode():
            hs, ys = self.run(states, xs)
        return tuple(it.array for it in (*hs, *ys))


def fuse_rnns(model: chainer.Link) -> None:
    """For one run of a working copy. A subclass with a recurrence of its own stays unrolled."""
    for link in model.links():
        for cell, classes in CELLS.items():
            if any(getattr(type(link), "rnn", None) is it.rnn for it in classes):
                internals.wrap_rnn(link, functools.partial(_call, link, cell))


def _call(link: Any, cell: str, run: Callable, states: list, xs: list, **options: Any) -> Any:
    # onnxruntime has these operators only in float32, and ONNX's have no dropout.
    if options or xs[0].dtype == numpy.float64 or (chainer.config.train and link.dropout):
        return run(states, xs, **options)
    states = [link.init_hx(xs) if it is None else it for it in states]
    weights = [array for layer in (*link.ws, *link.bs) for array in layer]
    outputs = NStepRNN(link, cell, len(xs), run).apply((*states, *xs, *weights))
    return outputs[: len(states)], list(outputs[len(states) :])
