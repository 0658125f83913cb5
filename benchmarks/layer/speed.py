"""Time SharedLinear beside its peers, and print the ratios as Markdown.

docs/performance.md explains the method.
"""

import argparse
import functools
import itertools
import os
import platform
import time
import tracemalloc
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import median

import chainer
import numpy as np
from threadpoolctl import threadpool_info

from chainer_sharedlinear.layout import Layout
from chainer_sharedlinear.pattern import as_pattern

from ..markdown_table import print_header, print_row
from . import speed_report as report
from .cases import CUBE, NAMED, NAMED_ON_GPU, SWEEP, Case, draw
from .contenders import (
    Call,
    Contender,
    Device,
    Floor,
    Products,
    append_zeros,
    chainer_contenders,
    tile_order,
)
from .pytorch_peer import PyTorch

ROUNDS = 7
BURST = 0.01  # seconds that a contender runs in each round, or one call if that is longer
PATIENCE = 0.5  # seconds of rounds, after which a slow contender stops at three of them


def check_agreement(case: Case, contenders: dict[str, Contender]) -> None:
    """Every contender must give the link's output and gradients."""
    tolerance = {"float16": 3e-2, "float32": 1e-4, "float64": 1e-12}[case.dtype]
    expected = [a.astype("float64") for a in contenders["link"].results()]
    for name, contender in contenders.items():
        results = contender.results()
        if name == "L.Linear":  # a shared weight's gradient is the sum over its copies
            padded = append_zeros(chainer.Variable(results[2]), case.n * case.k - case.in_size)
            groups = padded.array[:, tile_order(case)].reshape(-1, case.n, case.k)
            results[2] = groups.sum(1, dtype="float64")
        for label, got, want in zip(("y", "gx", "gW", "gb"), results, expected):
            error = float(((got - want) ** 2).sum() / max(float((want**2).sum()), 1.0)) ** 0.5
            if not error < tolerance:
                raise AssertionError(f"{case}: {name} is off by {error:.1e} in {label}")


def interleave(contenders: Mapping[str, Contender], mode: str) -> dict[str, float]:
    """Median seconds per call, over rounds in which the contenders take turns."""
    first = {name: contender.seconds(mode, 1) for name, contender in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(ROUNDS):
        for name in np.random.default_rng(turn).permutation(list(contenders)):
            if turn >= 3 and sum(times[name]) > PATIENCE:
                continue
            calls = max(1, round(BURST / min([first[name], *times[name]])))
            if first[name] < PATIENCE / 3:
                contenders[name].seconds(mode, calls)  # refill the caches that others used
            times[name].append(contenders[name].seconds(mode, calls))
    return {name: median(seconds) for name, seconds in times.items()}


def peak_bytes(contender: Contender, device: Device) -> int:
    """The most memory that one step allocates."""
    if device.xp is not np:
        pool = device.xp.cuda.MemoryPool()
        with device.xp.cuda.using_allocator(pool.malloc):
            contender.step()
        return int(pool.total_bytes())
    tracemalloc.start()
    contender.step()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def measure(case: Case, device: Device, pytorch: PyTorch) -> report.Result:
    if device.xp is not np:
        device.xp.get_default_memory_pool().free_all_blocks()
    contenders = chainer_contenders(case, device)
    if pytorch.version:
        contenders["PyTorch"] = pytorch.load(case)
    check_agreement(case, contenders)
    contenders["products"] = Products(case, device)
    if device.xp is np:
        contenders["floor"] = Floor(case, device)
    memory = peak_bytes(contenders["link"], device) / peak_bytes(contenders["L.Linear"], device)
    seconds = {mode: interleave(contenders, mode) for mode in report.MODES}
    return report.Result(case, seconds, memory)


def print_bandwidth(device: Device) -> None:
    """The bytes that the GPU's fold and tile move in a second, over those of a plain copy."""
    from chainer_sharedlinear.compute import gpu

    print_header("Bandwidth against a copy", "batch, widths", "fold", "tile")
    for dtype, kind in itertools.product(("float32", "float16"), ("tile", "repeat", "array")):
        case = CUBE._replace(dtype=dtype, pattern=kind)
        n, pattern = case.n, as_pattern(case.columns() if kind == "array" else kind)
        layout = Layout(case.in_size, n, pattern)
        x = device.xp.ones((case.batch, case.in_size), dtype)
        calls = {
            "copy": x.copy,
            "fold": functools.partial(gpu.fold, x, layout),
            "tile": functools.partial(gpu.tile, gpu.fold(x, layout), layout),
        }
        seconds = interleave({name: Call(device, f) for name, f in calls.items()}, "step")
        at_best = seconds["copy"] * (1 + 1 / n) / 2
        print_row(case, *(f"{at_best / seconds[name]:.0%}" for name in ("fold", "tile")))


def describe_machine(device: Device, pytorch: PyTorch) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    parts = [f"{next(names, platform.machine())} with {os.cpu_count()} cores"]
    if device.xp is not np:
        card = device.xp.cuda.runtime.getDeviceProperties(device.device.id)["name"].decode()
        parts += [card, f"CuPy {device.xp.__version__}"]
    parts += [f"Python {platform.python_version()}", f"NumPy {np.__version__}"]
    parts += [
        f"{pool['internal_api']} {pool['version']} on its {pool.get('architecture')} kernels"
        for pool in threadpool_info()
        if pool["user_api"] == "blas" and "numpy" in pool["filepath"]
    ]
    parts += [f"{name} is set" for name in os.environ if name.startswith("OPENBLAS_")]
    parts += [f"Chainer {chainer.__version__}", f"PyTorch {pytorch.version or 'not available'}"]
    return ", ".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="-1", help="-1 for the CPU, or a GPU's number")
    parser.add_argument("--seed", type=int, default=0, help="draws the grid's shapes")
    parser.add_argument("--shapes", type=int, default=80, help="how many shapes to draw")
    parser.add_argument("--plot", help="also plot the speed-up against n, to this file")
    parser.add_argument("--seconds", type=float, default=np.inf, help="then draw no more shapes")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    device = chainer.get_device(args.device)
    device.use()
    on_gpu, pytorch = device.xp is not np, PyTorch(device)
    print(describe_machine(device, pytorch))

    def run(title: str, cases: Iterable[Case]) -> list[report.Result]:
        return report.print_table(title, (measure(case, device, pytorch) for case in cases))

    with pytorch.pool:
        if on_gpu:
            print_bandwidth(device)
        run("Named shapes", NAMED_ON_GPU if on_gpu else NAMED)
        drawn = itertools.islice(draw(args.seed, on_gpu), args.shapes)
        in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, drawn)
        grid = run(f"Grid, seed {args.seed}", in_time)
        if args.plot:
            report.plot(run("Sweep over n", SWEEP), args.plot)
    if grid:
        report.print_summary(grid)


if __name__ == "__main__":
    main()
