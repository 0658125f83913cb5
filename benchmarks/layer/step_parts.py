"""Where a training step's time goes on the CPU: each part alone, beside the whole."""

import chainer
import numpy as np

from chainer_sharedlinear.compute import cpu_folds
from chainer_sharedlinear.layout import Layout
from chainer_sharedlinear.pattern import as_pattern

from ..markdown_table import print_header, print_row
from .cases import MEMORY, MLP, WIDE, Case
from .contenders import Call, Contender, InChainer, Products, chainer_contenders
from .speed import interleave

CASES = [
    Case(1, 64, 10, 4),
    MLP,
    Case(1024, 4096, 4096, 8),
    MEMORY._replace(batch=256),
    WIDE,
]
CPU = chainer.get_device(-1)


class Idle(chainer.FunctionNode):
    """Computes nothing, so its time is Chainer's own."""

    def __init__(self, y: np.ndarray) -> None:
        self.y = y

    def forward(self, inputs: tuple) -> tuple:
        self.retain_inputs((0, 1))
        self.grads = inputs
        return (self.y,)

    def backward(self, indexes: tuple, grad_outputs: tuple) -> list:
        return [chainer.Variable(grad) for grad in self.grads]


def parts(case: Case) -> dict[str, Contender]:
    x, W, b, gy = case.arrays()
    layout = Layout(case.in_size, case.n, as_pattern(case.pattern))
    ones = np.ones(case.batch, case.dtype)
    folded, y = cpu_folds.fold(x, layout), gy.copy()
    leaves = [chainer.Variable(a) for a in (x, W, b)]
    return {
        "whole step": chainer_contenders(case, CPU)["link"],
        "bare products": Products(case, CPU),
        "fold x": Call(CPU, lambda: cpu_folds.fold(x, layout)),
        "tile gx": Call(CPU, lambda: cpu_folds.tile(folded, layout)),
        "its page faults": Call(CPU, lambda: np.empty_like(x).ravel()[::1024].fill(0)),
        "bias": Call(CPU, lambda: (np.add(y, b, out=y), ones.dot(gy))),
        "an empty node": InChainer(CPU, lambda: Idle(gy).apply(leaves)[0], leaves, gy),
    }


def main() -> None:
    rows = {case: interleave(parts(case), "step") for case in CASES}
    print_header("Microseconds", "batch, widths", *rows[MLP])
    for case, seconds in rows.items():
        print_row(case, *(f"{s * 1e6:,.0f}" for s in seconds.values()))


if __name__ == "__main__":
    main()
