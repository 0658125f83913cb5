"""The table and plot that end ``train_mnist.py --compare``."""

from pathlib import Path

from chainer.training import Trainer
from chainer.training.extensions import PlotReport

ACCURACY = "validation/main/accuracy"


def compare(trainers: dict[str, Trainer], plot: Path) -> None:
    logs = {name: trainer.get_extension("LogReport").log for name, trainer in trainers.items()}
    print("\nmodel    parameters  test accuracy  seconds per epoch")
    for name, trainer in trainers.items():
        size = trainer.updater.get_optimizer("main").target.count_params()
        last = logs[name][-1]
        seconds = last["elapsed_time"] / last["epoch"]
        print(f"{name:8} {size:10,} {last[ACCURACY]:14.2%} {seconds:18.2f}")
    if not PlotReport.available():
        return

    from matplotlib.figure import Figure

    figure = Figure(layout="tight")
    axes = figure.subplots()
    for name, log in logs.items():
        axes.plot([e["epoch"] for e in log], [100 * e[ACCURACY] for e in log], "o-", label=name)
    axes.set(xlabel="epoch", ylabel="test accuracy, %")
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(plot)
    print(f"\nBoth learning curves are in {plot}")
