"""What each special case in compute/cpu.py earns: a step without it, over a step with it."""

from __future__ import annotations

import math
from unittest import mock

import chainer
from cases import MLP, Case
from contenders import Contender, chainer_contenders
from markdown_table import print_header, print_row
from speed import interleave

from chainer_sharedlinear.compute import cpu

# The constant that guards each, a value that turns it off, and shapes that it serves.
SPECIAL_CASES = [
    ("PADDED_OUTER", math.inf, [Case(1, 6400, 3400, 16), Case(4096, 1024, 1, 8)]),
    ("BIAS_COLUMN", math.inf, [Case(8192, 1024, 1024, 128), Case(700, 196, 1300, 14)]),
    (
        "GATHER_IN_PARTS",
        math.inf,
        [Case(1024, 16384, 128, 8, pattern="array"), Case(4096, 2048, 256, 32, pattern="array")],
    ),
    ("FEW_COLUMNS", 0, [Case(4096, 192, 64, 32), Case(2000, 400, 100, 50, pattern="array")]),
    ("FEW_SHARES", 0, [Case(4096, 64, 32, 2), Case(2000, 150, 50, 3)]),
    ("LOOK_UP_HALVES", 0, [MLP._replace(dtype="float16"), Case(30, 8000, 20, 8, "float16")]),
]


class Without(Contender):
    def __init__(self, link: Contender, name: str, off: float) -> None:
        self.link, self.patch = link, mock.patch.object(cpu, name, off)

    def seconds(self, mode: str, calls: int) -> float:
        with self.patch:
            return self.link.seconds(mode, calls)


def main() -> None:
    print_header("Time without, over time with", "special case", "batch, widths", "step", "infer")
    for name, off, cases in SPECIAL_CASES:
        for case in cases:
            link = chainer_contenders(case, chainer.get_device(-1))["link"]
            pair = {"with": link, "without": Without(link, name, off)}
            times = (interleave(pair, mode) for mode in ("step", "infer"))
            print_row(name, case, *(f"{t['without'] / t['with']:.2f}" for t in times))


if __name__ == "__main__":
    main()
