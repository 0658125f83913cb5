"""In onnxruntime with its defaults: the layer beside the dense one, and an LSTM two ways."""

import argparse
import itertools
from statistics import geometric_mean
from typing import Any

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import onnxruntime

from chainer_sharedlinear import SharedLinear
from chainer_sharedlinear.onnx import export

from ..markdown_table import print_header, print_row
from .cases import Case, draw
from .contenders import Call
from .speed import interleave

PATTERNS = ("array", "tile", "repeat")


def session(model: str | bytes, *inputs: np.ndarray) -> Call:
    options = onnxruntime.SessionOptions()
    # An idle session's threads would otherwise spin, and take cores from the one being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runtime = onnxruntime.InferenceSession(model, options)
    feed = {it.name: x for it, x in zip(runtime.get_inputs(), inputs)}
    return Call(chainer.get_device(-1), lambda: runtime.run(None, feed)[0])


def speed_ups(case: Case) -> list[float]:
    x, W, b, _ = case.arrays()
    columns: Any = case._replace(pattern="array").columns()
    links = {
        kind: SharedLinear(
            case.in_size, case.out_size, False, W, b, n_shares=case.n, pattern=pattern
        )
        for kind, pattern in zip(PATTERNS, (columns, "tile", "repeat"))
    }
    links["dense"] = links["array"].to_linear()
    protos = {kind: export(link, x[:1]) for kind, link in links.items()}
    contenders = {kind: session(it.SerializeToString(), x) for kind, it in protos.items()}
    ours, theirs = (contenders[kind].results()[0] for kind in ("array", "dense"))
    np.testing.assert_allclose(ours, theirs, atol=1e-4 * np.abs(theirs).max())
    seconds = interleave(contenders, "step")
    return [seconds["dense"] / seconds[kind] for kind in PATTERNS]


class Unrolled(L.LSTM):
    def forward(self, x: chainer.Variable) -> chainer.Variable:
        self.reset_state()
        return F.stack([L.LSTM.forward(self, step) for step in F.separate(x, 1)], 1)


class NStep(L.NStepLSTM):
    def forward(self, x: chainer.Variable) -> chainer.Variable:
        return F.stack(super().forward(None, None, F.separate(x))[2])


def print_lstm() -> None:
    print_header("100 steps of an LSTM", "batch, width", "unrolled time over ONNX's LSTM")
    for batch, width in ((1, 64), (1, 256), (16, 256)):
        x = np.random.randn(batch, 100, width).astype("f")
        models = {"unrolled": Unrolled(width, width), "n-step": NStep(1, width, width, 0)}
        protos = {name: export(it, x, input_shapes=x.shape) for name, it in models.items()}
        contenders = {name: session(it.SerializeToString(), x) for name, it in protos.items()}
        seconds = interleave(contenders, "step")
        print_row(f"{batch}, {width}", f"{seconds['unrolled'] / seconds['n-step']:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes")
    parser.add_argument("--shapes", type=int, default=80, help="how many shapes to draw")
    args = parser.parse_args()
    drawn = (it for it in draw(args.seed) if it.dtype == "float32" and it.n > 1)
    print_header(f"onnxruntime {onnxruntime.__version__}: dense time over ours", "", *PATTERNS)
    results = {}
    for case in itertools.islice(drawn, args.shapes):
        case = case._replace(pattern="tile", ndim=2)
        results[case] = speed_ups(case)
        print_row(case, *(f"{ratio:.2f}" for ratio in results[case]))
    print_header("Geometric mean (worst)", "", *PATTERNS)
    for name, least in (("shapes", 1), ("of them with 256 or more outputs", 256)):
        rows = [ratios for case, ratios in results.items() if case.out_size >= least]
        cells = (f"{geometric_mean(it):.2f} ({min(it):.2f})" for it in zip(*rows))
        print_row(f"{len(rows)} {name}", *cells)
    print_lstm()


if __name__ == "__main__":
    main()
