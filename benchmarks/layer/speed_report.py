"""Tables and the plot for speed.py."""

from collections.abc import Iterable
from statistics import geometric_mean
from typing import NamedTuple

from ..markdown_table import print_header, print_row
from .cases import Case

MODES = ("step", "infer")
CHAINER_PEERS = ("L.Linear", "tiling", "F.sum")
COLUMNS = (*CHAINER_PEERS, "PyTorch", "products", "floor")


class Result(NamedTuple):
    case: Case
    seconds: dict[str, dict[str, float]]  # by mode, then contender
    memory: float  # the link's peak in a step, over L.Linear's

    def speedup(self, peer: str, mode: str = "step", ours: str = "link") -> float:
        """The peer's time over ours. "best" and "shared" are the fastest such in Chainer."""
        seconds = self.seconds[mode]
        peers = {"best": CHAINER_PEERS, "shared": CHAINER_PEERS[1:]}.get(peer, (peer,))
        return min(seconds.get(name, float("nan")) for name in peers) / seconds[ours]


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


def plot(sweep: list[Result], filename: str) -> None:
    from matplotlib.figure import Figure

    ns = [result.case.n for result in sweep]
    figure = Figure(figsize=(6.4, 4), layout="tight")
    axes = figure.subplots()
    for name in ("products", "link", "PyTorch", "F.sum", "tiling"):
        if name in sweep[0].seconds["step"]:
            label = {"link": "SharedLinear", "products": "bare products"}.get(name, name)
            style = {"link": "o-", "products": "k:"}.get(name, ".--")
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
