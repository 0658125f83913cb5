"""Clustered models in onnxruntime beside the dense ones, and an export's memory (Linux)."""

import multiprocessing
import pickle
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import onnxruntime

from chainer_sharedlinear import cluster_weights
from chainer_sharedlinear.model.ties import count_parameters
from chainer_sharedlinear.onnx import export

from ..layer.onnx_speed import session
from ..layer.speed import interleave
from ..markdown_table import print_header, print_row
from . import tasks

MODELS = "MLP", "MiniLM", "Whisper-tiny", "ResNet-18"
BATCH = 8


def task_for(name: str) -> tuple[chainer.Link, tuple, Any]:
    if name != "MLP":
        model, x, forward, _ = tasks.load(name)
        return model, x if isinstance(x, tuple) else (x,), forward
    np.random.seed(0)
    model = chainer.Sequential(L.Linear(1024, 1024), F.tanh).repeat(24)
    model.cleargrads()
    return model, (np.random.randn(500, 1024).astype("f"),), None


def cost(work: Callable[[], object]) -> tuple[float, float]:
    """Its seconds, and the bytes by which it raises this process's peak memory."""

    def status(key: str) -> int:
        return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    before, start = status("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - start, status("VmHWM") - before


def exporting(path: Path) -> float:
    """The peak, with the model's own weights, over those weights."""
    sizes = []

    def work() -> None:
        with path.with_suffix(".pickle").open("rb") as file:
            model, x = pickle.load(file)
        sizes.append(4 * count_parameters(model))
        export(model, x, path)

    export(L.Linear(2, 2), np.ones((2, 2), "f"))  # so that the imports are not counted
    return cost(work)[1] / sizes[0]


def loading(path: Path) -> tuple[float, float]:
    return cost(lambda: onnxruntime.InferenceSession(path))


def in_a_new_process(function: Callable[[Path], Any], path: Path) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, path).result()


def measure(name: str, models: dict[str, chainer.Link], x: tuple, folder: Path) -> None:
    rows, sessions = {}, {}
    for kind, model in models.items():
        path = folder / f"{name} {kind}.onnx"
        path.with_suffix(".pickle").write_bytes(pickle.dumps((model, tuple(a[:1] for a in x))))
        times = in_a_new_process(exporting, path)
        seconds, peak = min(in_a_new_process(loading, path) for _ in range(3))
        sizes = f"{path.stat().st_size / 1e6:.1f}", f"{peak / 1e6:.0f}"
        rows[kind] = *sizes, f"{seconds:.2f}", f"{times:.1f}"
        sessions[kind] = session(str(path), *(a[:BATCH] for a in x))
    for kind, seconds in interleave(sessions, "step").items():
        print_row(f"{name}, {kind}", *rows[kind][:3], f"{1000 * seconds:.1f}", rows[kind][3])


def main() -> None:
    columns = "file, MB", "peak on loading, MB", "seconds to load", f"ms for {BATCH} samples"
    print_header("In onnxruntime", "", *columns, "peak of the export, in models")
    with tempfile.TemporaryDirectory() as folder:
        for name in MODELS:
            model, x, forward = task_for(name)
            small = cluster_weights(model, x, forward=forward, progress=False)
            measure(name, {"dense": model, "clustered": small}, x, Path(folder))


if __name__ == "__main__":
    main()
