"""File size against quality for pretrained models: clustering, NNCodec and int8 (POSIX)."""

import argparse
import multiprocessing
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from chainer_sharedlinear import cluster_weights
from chainer_sharedlinear.model.ties import count_parameters

from ..markdown_table import print_header, print_row
from . import file_peers, tasks

BITS = (3.3, 2.15)
QPS = (-32, -28, -24, -20)
UNTUNED = "Whisper-tiny", "ResNet-50"  # no constant was chosen on them; the plot leaves them out


class Point(NamedTuple):
    method: str
    setting: str
    ratio: float
    cost: float
    effort: tuple[str, str] = ("", "")  # seconds, and peak memory


def points(name: str) -> Iterator[Point]:
    task = tasks.load(name)
    model, dense = task.model, 4 * count_parameters(task.model)
    columns = "times smaller", tasks.TASKS[name].measure, "seconds", "peak memory, GB"
    print_header(f"{name}, {dense / 1e6:.0f} MB", "", *columns)
    for bits in (None, *(() if name in UNTUNED else BITS)):
        start = time.perf_counter()
        small = cluster_weights(model, task.x, bits=bits, forward=task.forward, progress=False)
        effort = f"{time.perf_counter() - start:.0f}", f"{file_peers.peak_gigabytes():.1f}"
        size, loaded = file_peers.ours(small, model)
        point = Point("`cluster_weights`", f"{bits} bits", dense / size, task.judge(loaded))
        yield point if bits else point._replace(setting="the defaults", effort=effort)
    for qp in QPS:
        size, loaded = file_peers.nncodec(model, qp)
        yield Point("NNCodec", f"qp {qp}", dense / size, task.judge(loaded))
    size, loaded = file_peers.int8(model)
    yield Point("int8", "per channel", dense / size, task.judge(loaded))


def measure(name: str) -> list[Point]:
    found = []
    for it in points(name):
        print_row(f"{it.method}, {it.setting}", f"{it.ratio:.1f}", f"{it.cost:.3g}", *it.effort)
        found.append(it)
    peer = sorted((it.cost, 1 / it.ratio) for it in found if it.method == "NNCodec" and it.cost > 0)
    costs, sizes = np.transpose(peer)
    print()
    for it in (it for it in found if "cluster" in it.method and costs[0] <= it.cost <= costs[-1]):
        share = 1 / it.ratio / np.interp(np.log(it.cost), np.log(costs), sizes)
        print(f"At the quality of {it.setting}: {share:.0%} of NNCodec's bytes.", flush=True)
    return found


def plot(results: dict[str, list[Point]], filename: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.4 * len(results), 3.4), layout="tight")
    for axes, (name, found) in zip(
        figure.subplots(1, len(results), squeeze=False)[0], results.items()
    ):
        for method in dict.fromkeys(it.method for it in found):
            line = sorted(
                (32 / it.ratio, it.cost) for it in found if it.method == method and it.cost > 0
            )
            if line:
                axes.semilogy(*zip(*line), "o-", label=method.strip("`"))
        axes.set(
            title=name, xlabel="bits a parameter, in the file", ylabel=tasks.TASKS[name].measure
        )
        axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(filename, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=tasks.TASKS, default=list(tasks.TASKS))
    parser.add_argument("--plot", help="also plot size against error, to this file")
    args, results = parser.parse_args(), {}
    for name in args.models:  # a new process has a peak of its own
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = pool.submit(measure, name).result()
    if args.plot:
        plot({name: it for name, it in results.items() if name not in UNTUNED}, args.plot)


if __name__ == "__main__":
    main()
