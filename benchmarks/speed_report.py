"""Tables, targets and the plot for speed.py."""

from __future__ import annotations

from statistics import geometric_mean
from typing import Iterable, Iterator, NamedTuple

from cases import GPU_LARGE, MEMORY, MLP, Case
from markdown_table import print_header, print_row

MODES = ("step", "infer")
CHAINER_PEERS = ("L.Linear", "tiling", "F.sum")
COLUMNS = (*CHAINER_PEERS, "PyTorch", "floor")


class Result(NamedTuple):
    case: Case
    seconds: dict[str, dict[str, float]]  # by mode, then contender
    memory: float  # the link's peak in a step, over L.Linear's

    def speedup(self, peer: str, mode: str = "step", ours: str = "link") -> float:
        """The peer's time over ours. "best" is the fastest peer in Chainer."""
        seconds = self.seconds[mode]
        peers = CHAINER_PEERS if peer == "best" else (peer,)
        return min(seconds.get(name, float("nan")) for name in peers) / seconds[ours]


class Target(NamedTuple):
    measure: str
    value: float
    bound: float
    at_most: bool = False


def ratio(value: float) -> str:
    return "-" if value != value else f"{value:.{2 if value < 3 else 1 if value < 20 else 0}f}"


def print_table(title: str, results: Iterable[Result]) -> list[Result]:
    """One row for each case. Cells read "step / inference", and above 1 the link is faster."""
    print_header(title, "batch, widths", "link, µs", *COLUMNS, "memory")
    done = []
    for result in results:
        micros = " / ".join(f"{result.seconds[mode]['link'] * 1e6:,.0f}" for mode in MODES)
        cells = (" / ".join(ratio(result.speedup(c, mode)) for mode in MODES) for c in COLUMNS)
        print_row(result.case, micros, *cells, f"{result.memory:.2f}")
        done.append(result)
    return done


def print_summary(grid: list[Result]) -> None:
    """Geometric means over the grid, with the worst case in brackets."""
    peers = ("L.Linear", "best", "PyTorch")
    print_header("Grid summary", "cases", "through", "mode", *peers)
    for dtype in sorted({result.case.dtype for result in grid}):
        results = [result for result in grid if result.case.dtype == dtype]
        for ours in ("link", "function") if dtype == "float32" else ("link",):
            for mode in MODES:
                speedups = ([r.speedup(peer, mode, ours) for r in results] for peer in peers)
                cells = (f"{ratio(geometric_mean(s))} ({ratio(min(s))})" for s in speedups)
                print_row(f"{len(results)} in {dtype}", ours, mode, *cells)
    memory = [result.memory for result in grid]
    print(
        f"\nPeak memory of a step over L.Linear's: geometric mean {geometric_mean(memory):.2f}, "
        f"from {min(memory):.2f} to {max(memory):.2f}."
    )


def cpu_targets(named: list[Result], grid: list[Result]) -> Iterator[Target]:
    at = {result.case: result for result in named}
    grid = [result for result in grid if result.case.dtype == "float32"]
    every = grid + [result for result in named if result.case.dtype == "float32"]
    yield Target("MLP step, against L.Linear", at[MLP].speedup("L.Linear"), 6)
    yield Target("MLP step, against tiling", at[MLP].speedup("tiling"), 8)
    for mode in MODES:
        speedups = [result.speedup("best", mode) for result in grid]
        yield Target(f"best Chainer peer, {mode}, geometric mean", geometric_mean(speedups), 1.6)
        yield Target(f"best Chainer peer, {mode}, worst shape", min(speedups), 0.95)
    large = [r for r in every if r.case.k >= 256 and r.seconds["step"]["floor"] > 5e-3]
    over = [1 / result.speedup("floor") for result in large]
    yield Target("large steps over the floor, geometric mean", geometric_mean(over), 1.15, True)
    yield Target("large steps over the floor, worst shape", max(over), 1.15, True)
    speedups = [result.speedup("PyTorch") for result in grid]
    yield Target("PyTorch, step, geometric mean", geometric_mean(speedups), 1)
    plain = [r for r in every if r.case.n == 1 and r.case.pattern != "array"]
    worst = max(1 / r.speedup("L.Linear", mode) for r in plain for mode in MODES)
    yield Target("n=1 over L.Linear, worst shape", worst, 1.05, True)
    half = at[MLP._replace(dtype="float16")]
    yield Target("float16 MLP step, against F.sum", half.speedup("F.sum"), 20)
    for pattern in ("repeat", "array"):  # each timed beside the same floor
        value = at[MLP].speedup("floor") / at[MLP._replace(pattern=pattern)].speedup("floor")
        yield Target(f"MLP step, {pattern} over tile", value, 1.3, True)
    yield Target(f"memory over L.Linear's at {MEMORY}", at[MEMORY].memory, 0.1, True)


def gpu_targets(named: list[Result]) -> Iterator[Target]:
    at = {result.case: result for result in named}
    for dtype in ("float32", "float16"):
        large, mlp = (at[case._replace(dtype=dtype)] for case in (GPU_LARGE, MLP))
        yield Target(f"{large.case}, against L.Linear", large.speedup("L.Linear"), 6)
        yield Target(f"{large.case}, against PyTorch", large.speedup("PyTorch"), 1)
        yield Target(f"{mlp.case}, against L.Linear", mlp.speedup("L.Linear"), 1)
        shared = min(mlp.speedup("tiling"), mlp.speedup("F.sum"))
        yield Target(f"{mlp.case}, against the best shared form", shared, 1.5)


def print_targets(targets: Iterable[Target]) -> None:
    print_header("Targets", "measure", "target", "measured", "")
    for measure, value, bound, at_most in targets:
        met = value <= bound if at_most else value >= bound
        verdict = "not run" if value != value else "met" if met else "**missed**"
        print_row(measure, f"{'≤' if at_most else '≥'} {bound}", ratio(value), verdict)


def plot(sweep: list[Result], filename: str) -> None:
    from matplotlib.figure import Figure

    ns = [result.case.n for result in sweep]
    figure = Figure(figsize=(6.4, 4), layout="tight")
    axes = figure.subplots()
    for name in ("floor", "link", "PyTorch", "F.sum", "tiling"):
        if name in sweep[0].seconds["step"]:
            label = {"link": "SharedLinear", "floor": "bare products"}.get(name, name)
            style = {"link": "o-", "floor": "k:"}.get(name, ".--")
            axes.loglog(ns, [r.speedup("L.Linear", ours=name) for r in sweep], style, label=label)
    batch, in_size, out_size = sweep[0].case[:3]
    axes.set_title(f"Training step, batch {batch}, {in_size} to {out_size}, float32")
    axes.set(xlabel="n_shares", ylabel="speed-up over L.Linear")
    axes.minorticks_off()
    axes.set_xticks(ns, map(str, ns))
    axes.set_yticks(ns, (f"{n}x" for n in ns))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(filename, dpi=110)
