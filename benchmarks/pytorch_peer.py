"""Eager PyTorch doing the fold, in its own process: its threads and NumPy's fight for cores."""

from __future__ import annotations

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import chainer
import numpy as np
from cases import Case
from contenders import Contender, Device, folder, tile_order

PAUSE = 0.06  # seconds, until the other process's idle threads stop spinning


class InPyTorch(Contender):
    def __init__(self, case: Case, device: str) -> None:
        import torch

        self.torch, self.on_gpu = torch, device != "cpu"
        *self.leaves, self.gy = (torch.tensor(a, device=device) for a in case.arrays())
        for leaf in self.leaves:
            leaf.requires_grad_()
        self.fold = folder(case, torch.tensor(tile_order(case), device=device), torch.sum)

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

    def results(self) -> list[np.ndarray]:
        return [a.detach().cpu().numpy() for a in self.step()]

    def synchronize(self) -> None:
        if self.on_gpu:
            self.torch.cuda.synchronize(self.gy.device)

    def seconds(self, mode: str, calls: int) -> float:
        with self.torch.set_grad_enabled(mode == "step"):
            return super().seconds(mode, calls)


class PyTorchProcess(Contender):
    """Passes each call on to an ``InPyTorch`` in a worker process."""

    def __init__(self, device: Device) -> None:
        self.target = "cpu" if device == chainer.get_device(-1) else f"cuda:{device.device.id}"
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.version = self.pool.submit(_version, self.target).result()

    def load(self, case: Case) -> PyTorchProcess:
        self.pool.submit(_load, case, self.target).result()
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


def _version(device: str) -> str | None:
    """PyTorch's version, or None if it is missing or cannot use the device."""
    try:
        import torch
    except ImportError:
        return None
    return str(torch.__version__) if device == "cpu" or torch.cuda.is_available() else None


def _load(case: Case, device: str) -> None:
    global _peer
    _peer = InPyTorch(case, device)


def _results() -> list[np.ndarray]:
    return _peer.results()


def _seconds(mode: str, calls: int) -> float:
    _peer.seconds(mode, calls)  # wake its threads after the pause
    return _peer.seconds(mode, calls)
