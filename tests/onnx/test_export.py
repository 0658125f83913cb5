"""Exported models, run by onnxruntime."""

import io
import os
import tempfile
import types

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import onnx
import pytest
from chainer.link_hooks import SpectralNormalization
from onnx.reference import ReferenceEvaluator
from onnx_helpers import input_shapes, model_of, run
from onnxruntime.quantization import quantize_dynamic, quantize_static
from reference import assert_close, dense_twin, make_link, randn, state

from chainer_sharedlinear import cluster_weights, unshare_weights
from chainer_sharedlinear.onnx import export, writing
from chainer_sharedlinear.onnx.converters import layer

pytestmark = pytest.mark.filterwarnings("error:the file fixes a batch size")


@pytest.fixture(params=["sum", "dense"])
def form(request, monkeypatch):
    monkeypatch.setattr(layer, "choose_form", lambda *args: request.param)


@pytest.mark.parametrize("opset", [7, 11])
@pytest.mark.parametrize("width, n", [(13, 3), (7, 7), (11, 1), (10, 6)])
def test_any_width(kind, form, width, n, opset):
    link, x = make_link(kind, width, 5, n), randn(4, width)
    assert_close(run(export(link, x[:1], opset_version=opset), x), dense_twin(link)(x))


def test_float16_is_summed_in_float32(kind, form):
    """onnxruntime would widen by itself, so the reference evaluator runs this."""
    with chainer.using_config("dtype", "float16"):
        link = make_link(kind, initialW=2**-10, nobias=True)
    proto = export(link, randn(1, 12, dtype="e"), input_names="x")
    (y,) = ReferenceEvaluator(proto).run(None, {"x": np.full((1, 12), 2**15, "e")})
    assert y.tolist() == [[384] * 5]


def test_onnxruntime_quantises_the_shared_weights(kind, form, tmp_path):
    link, x, files = make_link(kind, 400, 300, 2), randn(9, 400), (tmp_path / "a", tmp_path / "b")
    export(model_of(lambda x: link(x) + link(-2 * x), link=link), x, files[0])
    quantize_dynamic(*files)
    assert files[1].stat().st_size < 0.3 * files[0].stat().st_size < 0.33 * link.W.array.nbytes
    y = (link(x) + link(-2 * x)).array
    assert np.mean((run(str(files[1]), x) - y) ** 2) < 0.01 * y.var()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("nobias", [False, True])
@pytest.mark.parametrize("shape, axes", [((12,), 1), ((3, 4), 1), ((2, 12), 2), ((2, 6, 2), 2)])
def test_any_batch_size_gives_chainers_outputs(kind, form, shape, axes, nobias, dtype, capfd):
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


def test_a_single_sample_and_mixed_dtypes(kind, form):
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


def test_the_default_opset():
    assert export(make_link("tile"), randn(3, 12)).opset_import[0].version == 21


@pytest.mark.parametrize("clustered", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
def test_static_quantisation_does_no_more_harm_than_to_a_dense_layer(
    kind, form, per_channel, clustered, tmp_path
):
    def error(model):
        batches = iter([{"x": x}])
        data = types.SimpleNamespace(get_next=lambda: next(batches, None))
        export(model, x, tmp_path / "a", input_names="x")
        quantize_static(tmp_path / "a", tmp_path / "b", data, per_channel=per_channel)
        return np.std(run(str(tmp_path / "b"), x) - link(x).array)

    link, x = make_link(kind, 512, 128, 8), randn(8, 512)
    if clustered:
        link = cluster_weights(link, randn(99, 512))
    assert error(link) < 2 * error(link.to_linear())


def pooled(link):
    return model_of(lambda x: F.mean(link(x.reshape(-1, 12)).reshape(len(x), -1, 5), 1), link=link)


@pytest.mark.parametrize(
    "make, shape, cause",
    [
        (
            lambda link: model_of(lambda x: link(x) + np.eye(len(x), 5, dtype="f"), link=link),
            (4, 12),
            "Add is given a constant",
        ),
        (lambda link: model_of(lambda x: link(x) / len(x), link=link), (1, 12), "MulConstant|Div"),
        (lambda link: model_of(lambda x: sum(map(link, x)), link=link), (2, 1, 12), "loop"),
        (
            lambda link: model_of(lambda x: link(x.reshape(2, 12)), link=link),
            (2, 12),
            "model fails",
        ),
    ],
)
def test_a_batch_size_that_the_trace_baked_in_is_fixed_aloud(make, shape, cause):
    model = make(make_link("tile"))
    with pytest.warns(UserWarning, match=f"fixes a batch size.*({cause})") as caught:
        proto = export(model, np.zeros(shape, "f"))
    assert input_shapes(proto) == [shape]
    assert [w.filename for w in caught if "fixes a batch" in str(w.message)] == [__file__]
    x = randn(*shape)
    assert_close(run(proto, x), model(x))


@pytest.mark.parametrize("batch", [1, 3, 5])
@pytest.mark.parametrize(
    "make",
    [
        pooled,
        lambda link: chainer.Sequential(lambda x: link(x, 2), L.Scale(2, 5, bias_term=True)),
        lambda link: model_of(lambda x: x.reshape(len(x) * 3, x.shape[1], 4).reshape(x.shape)),
        lambda link: model_of(lambda x: F.concat([x, np.ones((len(x), 1, 12), "f")])),
        lambda link: model_of(lambda x: x + F.embed_id(np.arange(x.shape[1]), TABLE)),
        lambda link: model_of(lambda x: x + chainer.Variable(TABLE)[: x.shape[1]]),
        lambda link: model_of(lambda x: F.tile(x[:, :1], (1, x.shape[1], 1))),
    ],
)
def test_sizes_that_the_model_reads_from_its_inputs_stay_free(make, batch):
    model, x = make(make_link("tile")), randn(4, 7, 12)
    assert input_shapes(export(model, randn(batch, 3, 12))) == [("batch", 3, 12)]
    assert_close(run(export(model, randn(batch, 3, 12), input_shapes=("b", "t", 12)), x), model(x))


TABLE = randn(40, 12)


def test_axes_that_the_user_names_are_checked_too(tmp_path):
    link, x = make_link("tile"), randn(1, 3, 12)
    with pytest.raises(
        ValueError, match=r"differ .* \[\(1, 3, 12\)\].*Constant.* the inputs' sizes"
    ):
        export(
            model_of(lambda x: x * len(x)), x, tmp_path / "m.onnx", input_shapes=("batch", 3, 12)
        )
    assert not list(tmp_path.iterdir())
    model = model_of(lambda x: link(x, 2), link=link)
    proto, x = export(model, x, input_shapes=("batch", "time", 12)), randn(4, 9, 12)
    assert_close(run(proto, x), model(x))


def test_values_that_the_trace_baked_in_are_refused():
    link = make_link("tile")
    with pytest.raises(ValueError, match="outputs differ"):
        export(model_of(lambda x: link(x) + x.array[:, :5].copy(), link=link), randn(2, 12))


@pytest.mark.parametrize("rows", [(3, 7), (1, 1)])
def test_inputs_with_batches_of_their_own(rows):
    link = make_link("array")
    model = model_of(lambda a, b: F.concat((link(a), link(b)), 0), link=link)
    proto = export(model, [randn(count, 12) for count in rows])
    assert input_shapes(proto) == [("batch", 12), ("batch_1", 12)]
    a, b = randn(5, 12), randn(2, 12)
    assert_close(run(proto, a, b), model(a, b))


def test_an_invalid_graph_is_not_written(tmp_path):
    def convert(params):
        return [onnx.helper.make_node("Add", params.input_names, params.output_names)]

    with pytest.raises(ValueError, match="not valid at opset 21, in Chainer's Exp"):
        export(model_of(F.exp), randn(2, 12), tmp_path / "m", external_converters={"Exp": convert})
    assert not list(tmp_path.iterdir())


def test_a_converter_of_the_users_own_is_used_and_checked():
    def converter(kind):
        def convert(params):
            from onnx_chainer.onnx_helper import GraphBuilder

            graph, factor = GraphBuilder(), params.context.add_const(np.float32(3), "factor")
            graph.op(kind, [graph.op("Neg", params.input_names), factor])
            return graph.nodes(params.output_names)

        return {"Triple": convert}

    class Triple(chainer.Function):
        def forward(self, inputs):
            return (-3 * inputs[0],)

    pytest.importorskip("onnx_chainer.export")
    model, x = model_of(lambda x: F.tanh(Triple()(Triple()(F.sin(x))))), randn(2, 3)
    assert_close(run(export(model, x, external_converters=converter("Mul")), x), model(x))
    with pytest.raises(ValueError, match="Chainer's Triple gives other values"):
        export(model, x, external_converters=converter("Add"))
    with pytest.raises(ValueError, match="cannot export Chainer's Triple: there is no converter"):
        export(model, x)


def test_the_file_is_what_protobuf_would_write():
    model = chainer.Sequential(make_link("array", 120, 300), L.BatchNormalization(300))
    with tempfile.TemporaryFile() as file:
        proto = export(model, randn(2, 120), file, graph_name="net")
        file.seek(0)
        assert onnx.load_model_from_string(file.read()) == proto and proto.graph.name == "net"
    onnx.checker.check_model(proto, full_check=True)


def test_a_model_that_is_too_large_is_refused_before_it_runs(monkeypatch):
    monkeypatch.setattr(writing, "MOST_BYTES", 1000)
    with pytest.raises(ValueError, match=r"take 1,240 bytes.*at most 2 GiB"):
        export(model_of(pytest.fail, link=L.Linear(30, 10)), randn(1, 30))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"opset_version": 6}, "from 7 to .*, not 6"),
        ({"input_shapes": ("batch", 13)}, r"inputs have shapes \[\(2, 12\)\]"),
        ({"input_names": ["a", "b"]}, "takes 1 names"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        export(make_link("tile"), randn(2, 12), **options)


@pytest.mark.parametrize("opset", range(7, 12))
def test_every_opset_passes_the_full_check_at_the_oldest_ir_version(kind, form, opset):
    proto = export(make_link(kind), randn(2, 12), opset_version=opset)
    onnx.checker.check_model(proto, full_check=True)
    assert proto.ir_version == {7: 4, 8: 4, 9: 4, 10: 5, 11: 6}[opset]


@pytest.mark.parametrize("called", [False, True])
def test_spectral_normalization(kind, called):
    link, x = make_link(kind).add_hook(SpectralNormalization(factor=1)), randn(3, 12)
    if called:
        link(x)
    before = state(link)
    y = run(export(link, x[:1]), x)
    assert state(link) == before
    with chainer.using_config("train", False):
        assert_close(y, link(x))


def test_a_pattern_is_stored_once(form):
    link = make_link("array", 120, 120)
    proto = export(
        model_of(lambda x: F.concat([link(x) for _ in range(100)]), link=link), randn(1, 120)
    )
    stored = [*proto.graph.initializer, *(a.t for n in proto.graph.node for a in n.attribute)]
    assert sum(np.prod(t.dims) == 120 and t.data_type == t.INT32 for t in stored) == 1


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_conv_net_with_batch_normalization_keeps_its_free_batch(dtype):
    with chainer.using_config("dtype", dtype):
        model = chainer.Sequential(
            L.Convolution2D(1, 3, 3),
            L.BatchNormalization(3),
            F.relu,
            lambda h: F.max_pooling_2d(h, 2),
            make_link("repeat"),
            F.dropout,
            L.Linear(5, 2),
        )
    assert input_shapes(export(model, randn(1, 1, 6, 6, dtype=dtype))) == [("batch", 1, 6, 6)]


@pytest.mark.parametrize("pack", [lambda x: [x], lambda x: {"x": x}])
def test_the_example_input_is_left_alone(pack):
    x = pack(randn(2, 12))
    export(make_link("tile"), x)
    assert [type(a) for a in (x.values() if isinstance(x, dict) else x)] == [np.ndarray]


def test_named_inputs_and_outputs_on_request():
    link, x = make_link("tile"), randn(2, 12)
    proto, inputs, outputs = export(
        link, x, input_names="x", output_names="y", return_named_inout=True
    )
    assert_close(inputs["x"], x)
    assert_close(outputs["y"], run(proto, x))


def test_weights_as_inputs(form):
    link, x = make_link("array"), randn(2, 12)
    proto = export(link, x, export_params=False)
    assert_close(run(proto, x, link.W.array, link.b.array), link(x))


def test_a_training_graph_says_that_it_is_unchecked():
    with pytest.warns(UserWarning, match="training mode cannot be checked"):
        proto = export(chainer.Sequential(make_link("tile"), F.dropout), randn(2, 12), train=True)
    assert input_shapes(proto) == [(2, 12)]


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(file):
        raise OSError("No space left on device")

    link, x, path = make_link("tile"), randn(2, 12), tmp_path / "m.onnx"
    export(link, x, path)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        export(make_link("tile"), x, path)
    assert_close(run(str(path), x), link(x))
    assert list(tmp_path.iterdir()) == [path]
