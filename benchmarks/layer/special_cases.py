"""What each special case on the CPU earns: a step without it, over a step with it."""

import math
from typing import Any
from unittest import mock

import chainer

from chainer_sharedlinear import function
from chainer_sharedlinear.compute import cpu, cpu_folds, cpu_products, plan

from ..markdown_table import print_header, print_row
from .cases import MLP, Case
from .contenders import Contender, chainer_contenders
from .speed import interleave

ARRAY = "float32", "array"
# The name that guards each, a value that turns it off, and shapes that it serves.
SPECIAL_CASES: list[tuple[str, Any, list[Case]]] = [
    ("can_run_now", lambda *arrays: False, [Case(1, 64, 10, 4), MLP]),  # the hand-wired node
    ("ROW_BY_ROW", 1, [Case(2, 4096, 2048, 4), Case(3, 3000, 1000, 2)]),
    ("SMALL", 0, [Case(1, 64, 10, 4), Case(8, 256, 32, 4)]),
    ("PADDED_OUTER", math.inf, [Case(1, 6400, 3400, 16), Case(4096, 1024, 1, 8)]),
    ("BIAS_COLUMN", math.inf, [Case(8192, 1024, 1024, 128), Case(700, 196, 1300, 14)]),
    (
        "GATHER_IN_PARTS",
        math.inf,
        [Case(1024, 16384, 128, 8, *ARRAY), Case(300, 8000, 256, 8, *ARRAY)],
    ),
    ("FEW_COLUMNS", 0, [Case(4096, 128, 64, 32), Case(8192, 200, 32, 64, pattern="repeat")]),
    ("FEW_GATHERED", 0, [Case(2000, 400, 100, 50, *ARRAY), Case(500, 784, 60, 49, *ARRAY)]),
    ("WHOLE_COLUMNS", math.inf, [Case(18, 6615, 8, 27, *ARRAY), Case(40, 2000, 4, 8, *ARRAY)]),
    ("LOOK_UP_HALVES", 0, [MLP._replace(dtype="float16"), Case(30, 8000, 20, 8, "float16")]),
]


class Setting(Contender):
    """The link, with a constant at ``value`` if that is given."""

    def __init__(self, link: Contender, name: str, value: Any) -> None:
        (module,) = (m for m in (function, cpu, cpu_folds, cpu_products) if hasattr(m, name))
        value = getattr(module, name) if value is None else value
        self.link, self.patch = link, mock.patch.object(module, name, value)

    def seconds(self, mode: str, calls: int) -> float:
        plan.remembered.cache_clear()
        with self.patch:
            return self.link.seconds(mode, calls)


def main() -> None:
    print_header("Time without, over time with", "special case", "batch, widths", "step", "infer")
    for name, off, cases in SPECIAL_CASES:
        for case in cases:
            link = chainer_contenders(case, chainer.get_device(-1))["link"]
            pair = {"with": Setting(link, name, None), "without": Setting(link, name, off)}
            times = (interleave(pair, mode) for mode in ("step", "infer"))
            print_row(name, case, *(f"{t['without'] / t['with']:.2f}" for t in times))


if __name__ == "__main__":
    main()
