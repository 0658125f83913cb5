"""Wrote the chainer*.pickle.gz files here: run with that release of Chainer, on Python 3.6.

Each holds, by name, a model that has had a step of training, its inputs, and its outputs in
test mode. The models use only Chainer's own classes, so that they open without this file.
"""

import gzip
import pickle

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np


def rand(*shape):
    return np.random.rand(*shape).astype("f")


def zoo():
    flat, image, steps = [rand(2, 4)], [rand(2, 4, 3, 3)], [rand(3, 4), rand(2, 4)]
    links = [
        ("Linear", (4, 3), flat),
        ("Convolution2D", (4, 2, 2), image),
        ("ConvolutionND", (2, 4, 2, 2), image),
        ("Deconvolution2D", (4, 2, 2), image),
        ("DeconvolutionND", (2, 4, 2, 2), image),
        ("DilatedConvolution2D", (4, 2, 2), image),
        ("DepthwiseConvolution2D", (4, 2, 2), image),
        ("MLPConvolution2D", (4, (2, 2), 2), image),
        ("Inception", (4, 1, 1, 1, 1, 1, 1), image),
        ("InceptionBN", (4, 1, 1, 1, 1, 1, "max", 1), image),
        ("BatchNormalization", (4,), image),
        ("BatchRenormalization", (4,), image),
        ("GroupNormalization", (2, 4), image),
        ("LayerNormalization", (4,), flat),
        ("EmbedID", (5, 3), [np.arange(4, dtype="i")]),
        ("Bilinear", (4, 4, 2), flat * 2),
        ("Bias", (1, (4,)), image),
        ("Scale", (1, (4,), True), image),
        ("PReLU", (), flat),
        ("Swish", (None,), flat),
        ("Maxout", (4, 2, 2), flat),
        ("Highway", (4,), flat),
        ("LSTM", (4, 2), flat),
        ("StatelessLSTM", (4, 2), [None, None, *flat]),
        ("StatefulPeepholeLSTM", (4, 2), flat),
        ("GRU", (4, 2), flat),
        ("NStepLSTM", (1, 4, 2, 0), [None, None, steps]),
        ("NStepBiGRU", (1, 4, 2, 0), [None, steps]),
        ("NStepRNNTanh", (1, 4, 2, 0), [None, steps]),
        ("CRF1d", (4,), [flat * 2, [np.zeros(2, "i")] * 2]),
        ("Classifier", (L.Linear(4, 3),), [*flat, np.zeros(2, "i")]),
    ]
    for name, arguments, inputs in links:
        if hasattr(L, name):
            yield name, getattr(L, name)(*arguments), inputs
    if hasattr(chainer, "Sequential"):
        yield "Sequential", chainer.Sequential(L.Linear(4, 3), F.relu, L.Linear(3, 2)), flat


def first(outputs):
    return first(outputs[0]) if isinstance(outputs, (list, tuple)) else outputs


def main():
    np.random.seed(0)
    saved = {}
    for name, model, inputs in zoo():
        optimizer = chainer.optimizers.Adam()
        optimizer.setup(model)
        optimizer.add_hook(chainer.optimizer.WeightDecay(0.01))
        optimizer.update(lambda: F.sum(first(model(*inputs))))  # noqa: B023 (called at once)
        copy = pickle.dumps((model, optimizer), 2)
        with chainer.using_config("train", False):
            saved[name] = copy, inputs, first(model(*inputs)).data
    saved["lazy"] = pickle.dumps(L.Linear(None, 3), 2)
    with gzip.open(f"chainer{chainer.__version__[0]}.pickle.gz", "wb") as file:
        pickle.dump(saved, file, 2)


if __name__ == "__main__":
    main()
