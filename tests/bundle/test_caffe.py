"""Caffe models with layers that work in place."""

import chainer
import numpy as np
import pytest
from chainer.links.caffe import CaffeFunction
from chainer.links.caffe.protobuf3 import caffe_pb2
from reference import assert_close, randn

X, SLOPES = randn(2, 3, 4, 4), np.array([0.1, 0.2, 0.3], "f")


@pytest.fixture
def load(tmp_path):
    """data -> Sigmoid -> side; data -> the given layer, in place -> ReLU -> out."""

    def load(kind, slopes=SLOPES):
        net = caffe_pb2.NetParameter()
        net.layer.add(name="side", type="Sigmoid", bottom=["data"], top=["side"])
        layer = net.layer.add(name="bend", type=kind, bottom=["data"], top=["data"])
        layer.blobs.add(data=slopes.tolist())
        layer.prelu_param.channel_shared = len(slopes) == 1
        net.layer.add(name="out", type="ReLU", bottom=["data"], top=["out"])
        (tmp_path / "net").write_bytes(net.SerializeToString())
        return CaffeFunction(tmp_path / "net")

    return load


@pytest.mark.parametrize("slopes", [SLOPES, SLOPES[:1]])
def test_prelu(load, slopes):
    (y,) = load("PReLU", slopes)({"data": X}, ["data"])
    assert_close(y, np.where(X > 0, X, X * slopes[:, None, None]))


def test_a_file_from_before_prelu_was_supported_still_loads(load, through_file):
    model = load("PReLU")
    through_file(chainer.Chain(), model)
    assert_close(model.bend.W, SLOPES)


def test_only_outputs_that_depend_on_a_skipped_layer_are_refused(load):
    with pytest.warns(UserWarning, match="Skip the layer"):
        model = load("Power")
    for blob in ("data", "out"):
        with pytest.raises(RuntimeError, match=f'"{blob}" depends on the layer "bend"'):
            model({"data": X}, [blob])
    assert_close(model({"data": X}, ["side"])[0], 1 / (1 + np.exp(-X)))
    assert_close(model({"data": X}, ["out"], disable=["bend"])[0], X.clip(0))
