"""Eager PyTorch doing the fold."""

import importlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import chainer
import numpy as np

from .cases import Case
from .contenders import Contender, Device, folder, tile_order

PAUSE = 0.06  # seconds, until the other process's idle threads stop spinning


class InPyTorch(Contender):
    def __init__(self, case: Case, device: Device) -> None:
        import torch

        self.torch, self.device = torch, device
        arrays = *case.arrays(device.xp), device.send(tile_order(case))
        # Copied, so that they lie in memory as PyTorch's own allocator would have them.
        *self.leaves, self.gy, order = (torch.from_dlpack(a).clone() for a in arrays)
        for leaf in self.leaves:
            leaf.requires_grad_()
        self.fold = folder(case, order, torch.sum, lambda x, n: torch.nn.functional.pad(x, (0, n)))

    def infer(self) -> Any:
        x, W, b = self.leaves
        y = self.torch.nn.functional.linear(self.fold(x), W, b)
        return y if x.ndim == 2 else y.reshape(self.gy.shape)

    def step(self) -> list[Any]:
        y = self.infer()
        y.backward(self.gy)
        grads = [leaf.grad for leaf in self.leaves]
        for leaf in self.leaves:
            leaf.grad = None
        return [y, *grads]

    def results(self) -> list[Any]:
        return [self.device.xp.from_dlpack(a.detach()) for a in self.step()]

    def seconds(self, mode: str, calls: int) -> float:
        with self.torch.set_grad_enabled(mode == "step"):
            return super().seconds(mode, calls)


class PyTorch(Contender):
    """On a CPU it gets a process of its own, since its threads and NumPy's fight for cores."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.version = self.pool.submit(_version, device.xp is not np).result()

    def load(self, case: Case) -> Contender:
        if self.device.xp is not np:
            importlib.import_module("torch").cuda.empty_cache()
            return InPyTorch(case, self.device)
        self.pool.submit(_load, case).result()
        return self

    def results(self) -> list[np.ndarray]:
        return self.pool.submit(_results).result()

    def seconds(self, mode: str, calls: int) -> float:
        time.sleep(PAUSE)
        seconds = self.pool.submit(_seconds, mode, calls).result()
        time.sleep(PAUSE)
        return seconds


# The rest runs in the worker.
_peer: InPyTorch


def _version(on_gpu: bool) -> str | None:
    """PyTorch's version, or None if it is missing or cannot use the device."""
    try:
        import torch
    except ImportError:
        return None
    return str(torch.__version__) if not on_gpu or torch.cuda.is_available() else None


def _load(case: Case) -> None:
    global _peer
    _peer = InPyTorch(case, chainer.get_device(-1))


def _results() -> list[np.ndarray]:
    return _peer.results()


def _seconds(mode: str, calls: int) -> float:
    _peer.seconds(mode, calls)  # wake its threads after the pause
    return _peer.seconds(mode, calls)
