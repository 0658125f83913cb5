#!/usr/bin/env python
"""Train an MLP on MNIST, with a SharedLinear as its middle layer."""

import argparse
import os
import signal
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path

import chainer
import chainer.functions as F
import chainer.links as L
import mnist_data
import mnist_report
import numpy as np
from chainer import training
from chainer.training import extensions

from chainer_sharedlinear import SharedLinear


class MLP(chainer.Chain):
    """784-1000-900-10 by default. Without ``n_shares``, the middle layer is dense."""

    def __init__(self, n_units: int = 1000, n_shares: int | None = None) -> None:
        super().__init__()
        n_hidden = max(1, n_units * 9 // 10)
        with self.init_scope():
            self.l1 = L.Linear(784, n_units)
            if n_shares is None:
                self.l2 = L.Linear(n_units, n_hidden, nobias=True)
            else:
                self.l2 = SharedLinear(n_units, n_hidden, nobias=True, n_shares=n_shares)
            self.l3 = L.Linear(n_hidden, 10)

    def forward(self, x: chainer.Variable) -> chainer.Variable:
        h1 = F.relu(self.l1(x))
        h2 = F.relu(self.l2(h1))
        return self.l3(h2)


class PlainLog:
    """Standard output, without the code by which ``PrintReport`` erases a progress bar."""

    def write(self, text: str) -> None:
        print(text.replace("\033[J", ""), end="", flush=True)


def main() -> None:
    args = parse_args()
    device = get_device(args.device)

    # Both models start from the same seed, so --compare changes nothing about the shared one.
    try:
        np.random.seed(args.seed)
        shared = MLP(args.unit, args.n_shares)
    except ValueError as error:
        sys.exit(f"error: --n-shares can be at most --unit: {error}")
    np.random.seed(args.seed)
    dense = MLP(args.unit)

    folder = mnist_data.download() if args.download else args.data
    data = mnist_data.load(folder or mnist_data.SAMPLE)
    trainers = {"shared": make_trainer(shared, data, device, args.out, args)}
    if args.compare:
        trainers["dense"] = make_trainer(dense, data, device, args.out / "dense", args)
    if args.resume:
        resume(trainers, args.resume, args.epoch)

    print(f"Device: {device}, batch size: {args.batchsize}, epochs: {args.epoch}")
    print(f"Data: {len(data[0][0]):,} training and {len(data[1][0]):,} test images")
    if folder is None:
        print("This is a sample of MNIST. For the full set, pass --download or --data DIR.")
    print(f"\n{shared}")
    print(f"Parameters: {shared.count_params():,} (dense MLP: {dense.count_params():,})\n")
    run(trainers["shared"], args)
    print(f"\nThe log, plots, snapshots and model.npz are in {args.out}")

    if args.compare:
        print("\nNow the dense MLP:\n")
        run(trainers["dense"], args)
        mnist_report.compare(trainers, args.out / "compare.png")


def make_trainer(
    mlp: MLP, data: tuple, device: chainer.backend.Device, out: Path, args: argparse.Namespace
) -> training.Trainer:
    try:
        out.mkdir(parents=True, exist_ok=True)
        probe = out / f".probe-{os.getpid()}"  # tempfile would hang on Windows if this fails
        probe.open("xb").close()
        probe.unlink()
    except OSError as error:
        sys.exit(f"error: cannot write to {out}: {error.strerror}")
    model = L.Classifier(mlp).to_device(device)
    optimizer = chainer.optimizers.Adam().setup(model)

    train, test = (chainer.datasets.TupleDataset(*split) for split in data)
    train_iter = chainer.iterators.SerialIterator(
        train, args.batchsize, order_sampler=resumable_shuffle(args.seed)
    )
    test_iter = chainer.iterators.SerialIterator(test, args.batchsize, repeat=False, shuffle=False)
    updater = training.updaters.StandardUpdater(train_iter, optimizer, device=device)
    trainer = training.Trainer(updater, (args.epoch, "epoch"), out=str(out))

    trainer.extend(extensions.Evaluator(test_iter, model, device=device))
    trainer.extend(extensions.LogReport())
    columns = ["epoch"]
    for measure in ("loss", "accuracy"):
        keys = [f"main/{measure}", f"validation/main/{measure}"]
        columns += keys
        if extensions.PlotReport.available():
            trainer.extend(extensions.PlotReport(keys, "epoch", filename=f"{measure}.png"))
    if sys.stdout.isatty():
        trainer.extend(extensions.PrintReport([*columns, "elapsed_time"]))
        trainer.extend(extensions.ProgressBar(update_interval=20))
    else:
        trainer.extend(extensions.PrintReport([*columns, "elapsed_time"], out=PlainLog()))

    return trainer


def run(trainer: training.Trainer, args: argparse.Namespace) -> None:
    """Train. The run ends with a snapshot, also on Ctrl-C, which lets the iteration finish."""
    updater, pressed, stopping = trainer.updater, False, False

    def on_ctrl_c(number: int, frame: object) -> None:
        nonlocal pressed
        pressed = True

    def finished(trainer: training.Trainer) -> bool:
        return updater.epoch >= args.epoch

    def snapshot_is_due(trainer: training.Trainer) -> bool:
        nonlocal stopping
        stopping = pressed  # a later key waits for the next iteration's snapshot
        regular = args.frequency > 0 and updater.is_new_epoch and not updater.epoch % args.frequency
        return regular or stopping or finished(trainer)

    def stop(trainer: training.Trainer) -> None:
        snapshot = Path(trainer.out, f"snapshot_iter_{updater.iteration}")
        sys.exit(f"Interrupted. To continue, add --resume {snapshot}")

    # Chainer writes these elsewhere and then moves them, so a kill leaves no partial file.
    mlp = updater.get_optimizer("main").target.predictor
    trainer.extend(extensions.snapshot_object(mlp, "model.npz"), trigger=finished)
    trainer.extend(extensions.snapshot(), trigger=snapshot_is_due)
    trainer.extend(stop, trigger=lambda trainer: stopping, priority=-1000)
    if not finished(trainer):
        usual = signal.signal(signal.SIGINT, on_ctrl_c)
        trainer.run()
        signal.signal(signal.SIGINT, usual)
        if pressed:
            stop(trainer)


def resumable_shuffle(seed: int | None) -> Callable[[np.ndarray, int], np.ndarray]:
    """Draw each epoch's order from the one before: snapshots hold that, but no random state."""

    def next_order(order: np.ndarray, position: int) -> np.ndarray:
        entropy = None if seed is None else [seed, *order[:64]]
        return np.random.default_rng(entropy).permutation(len(order))

    return next_order


def resume(trainers: dict[str, training.Trainer], snapshot: Path, last_epoch: int) -> None:
    shared, dense = trainers["shared"], trainers.get("dense")
    if dense and snapshot.parent.resolve() == Path(dense.out).resolve():
        # The shared MLP was finished by then, and its log is in its own last snapshot.
        load(dense, snapshot)
        snapshots = Path(shared.out).glob("snapshot_iter_*")
        load(shared, max(snapshots, key=lambda path: path.stat().st_mtime, default=snapshot))
    else:
        load(shared, snapshot)
    epoch = min(trainer.updater.epoch for trainer in trainers.values())
    if epoch >= last_epoch:
        sys.exit(f"error: {snapshot} is from epoch {epoch}; pass a later --epoch")


def load(trainer: training.Trainer, snapshot: Path) -> None:
    try:
        with zipfile.ZipFile(snapshot) as archive:
            whole = archive.testzip() is None
    except Exception:  # which error depends on the byte that is wrong
        whole = False
    if not whole:
        sys.exit(f"error: cannot resume: {snapshot} is missing, damaged or not a snapshot")
    try:
        chainer.serializers.load_npz(snapshot, trainer)
    except (KeyError, ValueError) as error:
        sys.exit(
            f"error: {snapshot} is not a snapshot for this data, --unit and --n-shares: {error}"
        )


def get_device(spec: str) -> chainer.backend.Device:
    try:
        device = chainer.get_device(spec)
        device.use()
    except (RuntimeError, ValueError) as error:
        sys.exit(f"error: device {spec} is not available: {' '.join(str(error).split())}")
    return device


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise ValueError(text)
    return int(text)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--batchsize", "-b", type=positive, default=100, help="images in a batch (default 100)")
    add("--epoch", "-e", type=positive, default=20, help="passes over the data (default 20)")
    add("--frequency", "-f", type=int, default=-1, help="epochs per snapshot (default: at the end)")
    add("--device", "-d", default="-1", help="-1 for the CPU (default), or a GPU's number")
    add("--gpu", "-g", dest="device", nargs="?", const="0", help="as --device; alone, GPU 0")
    add("--out", "-o", type=Path, default="result", help="output folder (default result)")
    add("--resume", "-r", type=Path, help="continue from this snapshot")
    add("--unit", "-u", type=positive, default=1000, help="first hidden width (default 1000)")
    add("--n-shares", type=positive, default=10, help="inputs that share a weight (default 10)")
    add("--seed", type=seed, help="make the run repeatable, also across --resume")
    add("--compare", action="store_true", help="also train the dense MLP, and compare the two")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--data", type=Path, metavar="DIR", help="folder with the four IDX files")
    source("--download", action="store_true", help="fetch full MNIST into a cache, and use it")
    return parser.parse_args()


if __name__ == "__main__":
    try:
        main()
    except (mnist_data.DataError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
