"""Models from before Chainer 7: its own pickles, and Caffe's files."""

import gzip
import pickle

import chainer
import chainer.functions as F
import numpy as np
import pytest
from helpers import ROOT
from reference import assert_close, randn
from saved.write_pickle import first

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize("release", [3, 4, 5, 6])
def test_an_older_chainers_pickles_give_their_outputs_and_train_on(release):
    with gzip.open(ROOT / f"tests/saved/chainer{release}.pickle.gz") as file:
        saved = pickle.load(file)
    assert pickle.loads(saved.pop("lazy"))(randn(2, 4)).shape == (2, 3) and len(saved) > 25
    for name, (pickled, inputs, expected) in saved.items():
        model, optimizer = pickle.loads(pickled)
        assert type(model).__name__ in str(model.copy("copy").to_device("@numpy")), name
        with chainer.using_config("train", False):
            assert_close(first(model(*inputs)), np.asarray(expected))
        before = [param.array.copy() for param in model.params()]
        optimizer.update(lambda: F.sum(first(model(*inputs))))  # noqa: B023 (called at once)
        assert any((a != b.array).any() for a, b in zip(before, model.params())), name
        optimizer.remove_hook("WeightDecay")


def test_an_imported_caffe_model_can_be_pickled(tmp_path):
    from chainer.links.caffe import CaffeFunction
    from chainer.links.caffe.protobuf3 import caffe_pb2

    def add(kind, *arrays, sources=1, **options):
        layer = net.layer.add(name=kind, type=kind, bottom=["h"] * sources, top=["h"], **options)
        for array in arrays:
            layer.blobs.add(data=array.ravel().tolist()).shape.dim.extend(array.shape)

    net, (K, c, W, b) = (
        caffe_pb2.NetParameter(),
        (randn(4, 3, 2, 1), randn(4), randn(5, 4), randn(5)),
    )
    add(
        "Convolution",
        K,
        c,
        convolution_param={"kernel_size": [2, 1], "stride": [1, 1], "pad": [0, 0]},
    )
    add("Eltwise", sources=2, eltwise_param={"coeff": [1, 2]})
    add("Scale", c, scale_param={})
    add("Pooling", pooling_param={"global_pooling": True})
    add("Reshape", reshape_param={"shape": {"dim": [-1, 4]}})
    add("InnerProduct", W, b, inner_product_param={"num_output": 5})
    (tmp_path / "net").write_bytes(net.SerializeToString())
    model, x = pickle.loads(pickle.dumps(CaffeFunction(tmp_path / "net"))), randn(2, 3, 4, 4)
    h = 3 * F.convolution_2d(x, K, c).array * c[:, None, None]
    assert_close(model({"h": x}, ["h"])[0], h.max((2, 3)) @ W.T + b)
