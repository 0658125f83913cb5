"""Exported models, run by onnxruntime."""

import io

import chainer
import chainer.functions as F
import chainer.links as L
import onnx
import onnxruntime
import pytest
from reference import assert_close, make_link, randn

from chainer_sharedlinear import unshare_weights
from chainer_sharedlinear.onnx import export


def run(model, *inputs):
    session = onnxruntime.InferenceSession(
        model if isinstance(model, str) else model.SerializeToString()
    )
    assert len(session.get_inputs()) == len(inputs)
    return session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs)})[0]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("nobias", [False, True])
@pytest.mark.parametrize("shape, axes", [((12,), 1), ((3, 4), 1), ((2, 12), 2), ((2, 6, 2), 2)])
def test_any_batch_size_gives_chainers_outputs(kind, shape, axes, nobias, dtype, capfd):
    with chainer.using_config("dtype", dtype):
        link = make_link(kind, nobias=nobias)
    model = chainer.Chain(link=link)
    model.forward = lambda x: link(x, axes)
    proto = export(model, randn(2, *shape, dtype=dtype))
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    for batch in (1, 7):
        x = randn(batch, *shape, dtype=dtype)
        assert_close(run(proto, x), model(x))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("opset", [7, 11])
def test_a_whole_network(kind, opset, tmp_path):
    model = chainer.Sequential(
        L.Convolution2D(1, 2, 3), F.relu, L.Linear(12), make_link(kind, 12, 12), make_link(kind)
    )
    model(randn(1, 1, 6, 6))
    path = tmp_path / "my model.onnx"
    export(model, randn(1, 1, 6, 6), path, opset_version=opset, input_names="image", save_text=True)
    x = randn(5, 1, 6, 6)
    assert_close(run(str(path), x), model(x))
    assert 'name: "image"' in (tmp_path / "my model.onnx.txt").read_text()


def test_a_single_sample_and_mixed_dtypes(kind):
    link, x = make_link(kind, nobias=True), randn(12, dtype="d")
    assert_close(run(export(link, x), x), link(x))


def test_several_inputs_and_one_link_called_twice(kind):
    model = chainer.Chain(link=make_link(kind))
    model.forward = lambda a, b: model.link(a) * model.link(b)
    a, b = randn(3, 12), randn(3, 12)
    assert_close(run(export(model, (a[:1], b[:1])), a, b), model(a, b))


def test_the_file_is_n_times_smaller(kind):
    link, files = make_link(kind, 1000, 900, 10), (io.BytesIO(), io.BytesIO())
    for model, file in zip((link, unshare_weights(link)), files):
        export(model, randn(1, 1000), file)
    assert 9.5 < len(files[1].getvalue()) / len(files[0].getvalue()) <= 10


def test_the_layer_alone_also_exports_at_a_current_opset(kind):
    link, x = make_link(kind), randn(3, 12)
    with pytest.warns(UserWarning, match="tested only with opset"):
        proto = export(link, x, opset_version=17)
    assert_close(run(proto, x), link(x))
