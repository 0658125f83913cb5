"""What speed.py's results are held against."""

from __future__ import annotations

import math
from statistics import geometric_mean
from typing import Iterable, Iterator, NamedTuple

from cases import CUBE, MEMORY, MLP
from markdown_table import print_header, print_row
from speed_report import MODES, Result, ratio


class Target(NamedTuple):
    measure: str
    value: float
    bound: float
    at_most: bool = False


def mean(values: list[float]) -> float:
    return geometric_mean(values) if values else math.nan


def against(
    results: list[Result], peer: str, mode: str, average: float | None, worst: float | None = None
) -> Iterator[Target]:
    speedups = [result.speedup(peer, mode) for result in results]
    dtypes = " and ".join(sorted({result.case.dtype for result in results}))
    title = f"{peer}, {mode}, {len(results)} shapes in {dtypes}"
    if average is not None:
        yield Target(f"{title}: geometric mean", mean(speedups), average)
    if worst is not None:
        yield Target(f"{title}: worst", min(speedups, default=math.nan), worst)


def cpu_targets(named: list[Result], grid: list[Result]) -> Iterator[Target]:
    at = {result.case: result for result in named}
    single, half = ([r for r in grid if r.case.dtype == d] for d in ("float32", "float16"))
    every = single + [result for result in named if result.case.dtype == "float32"]
    yield Target("MLP step, against L.Linear", at[MLP].speedup("L.Linear"), 6)
    yield Target("MLP step, against tiling", at[MLP].speedup("tiling"), 8)
    for mode in MODES:
        yield from against(single, "best", mode, 2, 0.95)
    yield from against(single, "PyTorch", "step", 1.25)
    yield from against(half, "PyTorch", "step", 1)
    over = [1 / r.speedup("floor") for r in single if r.seconds["step"]["floor"] > 5e-3]
    title = f"{len(over)} drawn steps with a floor above 5 ms, over that floor"
    yield Target(f"{title}: geometric mean", mean(over), 1.1, True)
    yield Target(f"{title}: worst", max(over, default=math.nan), 1.3, True)
    plain = [r for r in every if r.case.n == 1 and r.case.pattern != "array"]
    worst = max(1 / r.speedup("L.Linear", mode) for r in plain for mode in MODES)
    yield Target("n=1 over L.Linear, worst shape", worst, 1.05, True)
    mlp_half = at[MLP._replace(dtype="float16")]
    yield Target("float16 MLP step, against F.sum", mlp_half.speedup("F.sum"), 20)
    for pattern in ("repeat", "array"):  # each timed beside the same products
        other = at[MLP._replace(pattern=pattern)]
        value = at[MLP].speedup("products") / other.speedup("products")
        yield Target(f"MLP step, {pattern} over tile", value, 1.3, True)
    yield Target(f"memory over L.Linear's at {MEMORY}", at[MEMORY].memory, 0.1, True)


def gpu_targets(named: list[Result], grid: list[Result]) -> Iterator[Target]:
    for mode in MODES:
        yield from against(grid, "shared", mode, 2.5, 1)
        yield from against(named + grid, "L.Linear", mode, None, 0.9)
    yield from against(grid, "PyTorch", "step", 2, 0.95)
    yield from against(grid, "PyTorch", "infer", 1)
    for result in named:
        if result.case[:4] == CUBE[:4]:
            for mode, bound in zip(MODES, (6, 5.5)):
                value = result.speedup("L.Linear", mode)
                yield Target(f"L.Linear, {mode}, at {result.case}", value, bound)


def print_targets(targets: Iterable[Target]) -> None:
    print_header("Targets", "measure", "target", "measured", "")
    for measure, value, bound, at_most in targets:
        met = value <= bound if at_most else value >= bound
        verdict = "not run" if math.isnan(value) else "met" if met else "**missed**"
        print_row(measure, f"{'≤' if at_most else '≥'} {bound}", ratio(value), verdict)
