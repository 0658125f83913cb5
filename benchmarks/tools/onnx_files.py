"""A clustered ResNet-18 in onnxruntime beside the dense one, and an export's memory (POSIX)."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import chainer
import chainer.links as L
import numpy as np

from chainer_sharedlinear import cluster_weights
from chainer_sharedlinear.onnx import export

from ..layer.onnx_speed import session
from ..layer.speed import interleave
from ..markdown_table import print_header, print_row
from . import tasks
from .file_peers import peak_gigabytes


def memory(path: Path) -> float:
    """The peak, with the model's own weights, over those weights."""
    import onnxruntime  # noqa: F401 (so that its own memory is not counted)

    start = peak_gigabytes()
    model = chainer.Sequential()
    for _ in range(8):
        model.append(L.Linear(3000, 3000, initialW=1 / 3000))
        model.cleargrads()
    export(model, np.ones((1, 3000), np.float32), path)
    return (peak_gigabytes() - start) / (4e-9 * model.count_params())


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak = pool.submit(memory, Path(folder, "mlp.onnx")).result()
        task, rows, sessions = tasks.load("ResNet-18"), {}, {}
        small = cluster_weights(task.model, task.x, progress=False)
        for name, model in (("dense", task.model), ("clustered", small)):
            path = Path(folder, f"{name}.onnx")
            export(model, task.x[:1], path, input_names="x")
            start = time.perf_counter()
            sessions[name] = session(str(path), task.x[:8])
            rows[name] = f"{path.stat().st_size / 1e6:.2f}", f"{time.perf_counter() - start:.2f}"
    seconds = interleave(sessions, "step")
    print_header("ResNet-18", "", "MB", "seconds to load", "ms for 8 images")
    for name, cells in rows.items():
        print_row(name, *cells, f"{1000 * seconds[name]:.1f}")
    print(f"\nExporting a dense MLP peaks at {peak:.1f} times the memory of its weights.")


if __name__ == "__main__":
    main()
