"""Ordinary models that must export."""

import tracemalloc

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import onnx
import pytest
from onnx_helpers import input_shapes, model_of, onnxruntime, run, run_all
from reference import assert_close, make_link, randn

from benchmarks.tools import gpt2, minilm
from chainer_sharedlinear import cluster_weights
from chainer_sharedlinear.clustering import attached_grids
from chainer_sharedlinear.clustering.grid import Grid
from chainer_sharedlinear.model.ties import tied_groups
from chainer_sharedlinear.onnx import export

pytestmark = pytest.mark.filterwarnings("error:the (file fixes|model keeps)")


@pytest.mark.parametrize("order", ["ab", "ba", "aba", "xb"])
@pytest.mark.parametrize("named", [False, True])
def test_heads_come_in_the_models_order(order, named):
    def forward(x):
        a = model.a(x)
        return [{"x": x, "a": a, "b": model.b(a)}[name] for name in order]

    model, x = model_of(forward, a=make_link("tile"), b=L.Linear(5, 5)), randn(7, 12)
    names = [f"y{i}" for i in range(len(order))] if named else None
    outputs = run_all(export(model, x[:2], input_names="x", output_names=names), x=x)
    assert len(outputs) == len(order)
    for ours, theirs in zip(outputs.values(), model(x)):
        assert_close(ours, theirs)


@pytest.mark.parametrize("names", [["b", "a"], ["a", "b"], {"b": "b", "a": "a"}])
def test_names_that_are_a_dicts_keys_go_to_their_own_values(names):
    link, x = make_link("tile"), {"a": randn(3, 12), "b": randn(3, 12)}
    model = model_of(lambda a, b: {"a": link(a), "b": 2 * link(b)}, link=link)
    inner = {key: f"in_{key}" for key in x}
    outputs = run_all(
        export(model, x, input_names=inner, output_names=names), in_a=x["a"], in_b=x["b"]
    )
    for key, y in model(**x).items():
        assert_close(outputs[key], y)
    (y,) = run_all(export(model_of(lambda a, b: a - b), x, input_names=names), **x).values()
    assert_close(y, x["a"] - x["b"])
    with pytest.raises(ValueError, match=r"output_names is \['b', 'c'\]"):
        export(model, x, output_names=["b", "c"])


@pytest.mark.parametrize("batch", [1, 3])
def test_a_dense_layer_on_sequences_leaves_both_axes_free(batch):
    dense, x = L.Linear(12, 5), randn(4, 7, 12)
    model = model_of(lambda x: dense(x, n_batch_axes=2) + F.linear(x, dense.W, None, 2), link=dense)
    assert input_shapes(export(model, x[:batch])) == [("batch", 7, 12)]
    assert_close(run(export(model, x[:batch, :2], input_shapes=("b", "t", 12)), x), model(x))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("opset", [7, 11])
def test_layer_normalization(dtype, opset):
    with chainer.using_config("dtype", dtype):
        link = L.LayerNormalization(12, 0.1, *[chainer.initializers.Normal(1)] * 2)
    x = 3 + randn(5, 12, dtype=dtype)
    assert_close(run(export(link, x[:1], opset_version=opset), x), link(x))


@pytest.mark.parametrize("batch", [1, 3])
def test_a_transformer(monkeypatch, batch):
    for name, size in {"WORDS": 50, "POSITIONS": 8, "WIDTH": 24, "DEPTH": 2}.items():
        monkeypatch.setattr(minilm, name, size)
    model, words = minilm.MiniLM(), np.random.randint(50, size=(5, 6), dtype="i")
    mask = (np.arange(6) <= np.arange(5)[:, None]).astype("f")
    assert_close(run(export(model, (words[:batch], mask[:batch])), words, mask), model(words, mask))


class LanguageModel(chainer.Chain):
    def __init__(self):
        super().__init__(embed=L.EmbedID(20, 6), rnn=L.LSTM(6, 8), out=L.Linear(8, 20))

    def forward(self, word):
        return self.out(self.rnn(F.dropout(self.embed(word))))


@pytest.mark.parametrize("opset", [7, 11])
def test_an_lstm_over_a_sequence(opset):
    def unroll(words):
        lm.rnn.reset_state()
        return F.stack([lm(word) for word in F.separate(words, 1)], 1)

    lm, words = LanguageModel(), np.random.randint(20, size=(5, 4), dtype="i")
    proto = export(model_of(unroll, lm=lm), words[:2], opset_version=opset)
    with chainer.using_config("train", False):
        assert_close(run(proto, words), unroll(words))


def test_an_lstm_with_its_state_as_inputs():
    def step(x, c, h):
        rnn.set_state(chainer.as_variable(c), chainer.as_variable(h))
        return rnn(x), rnn.c

    rnn, x = L.LSTM(6, 8), {"x": randn(5, 6), "c": randn(5, 8), "h": randn(5, 8)}
    zeros = {name: np.zeros_like(a[:1]) for name, a in x.items()}
    proto = export(model_of(step, rnn=rnn), zeros, input_names=list(x))
    for ours, theirs in zip(run_all(proto, **x).values(), step(**x)):
        assert_close(ours, theirs)


def test_an_lstm_on_a_shrinking_batch():
    c, x = randn(5, 3), randn(2, 12)
    shapes = [c.shape, x.shape]
    proto = export(model_of(F.lstm), (c, x), input_names=["c", "x"], input_shapes=shapes)
    for ours, theirs in zip(run_all(proto, c=c, x=x).values(), F.lstm(c, x)):
        assert_close(ours, theirs)


@pytest.mark.parametrize("used", [False, True])
def test_a_state_that_the_file_cannot_keep_is_pointed_out(used):
    model, words = LanguageModel(), np.arange(3, dtype="i")
    if used:
        model(words)
    with pytest.warns(UserWarning, match="keeps a state between calls"):
        proto = export(model, words, input_shapes=words.shape)
    with chainer.using_config("train", False):
        assert_close(run(proto, words), model(words))


@pytest.mark.parametrize("opset", [7, 11, 21])
@pytest.mark.parametrize("largest", [7, 8, 127, 128, 2**15, 2**22])
def test_any_codes_reach_the_runtime(largest, opset):
    codes = np.random.randint(-8, 8, (33, 41))
    codes[0, 1], codes[20, 2], codes[-1, -1] = largest, -largest - 1, largest
    grid = Grid.of(codes.astype("i"), 1 + abs(randn(33)), 1 + abs(randn(41)), np.dtype("f"))
    model = L.EmbedID(33, 41, ignore_label=-1)
    attached_grids.assign(tied_groups(model)[0][0], grid)
    ids = np.arange(-1, 33, dtype="i")
    proto = export(model, ids, opset_version=opset)
    assert not any(
        it.data_type == it.FLOAT and np.prod(it.dims) > 41 for it in proto.graph.initializer
    )
    np.testing.assert_array_equal(run(proto, ids), model(ids).array)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_clustered_convolutions_and_a_tied_head(dtype):
    def forward(words):
        h = net.conv(F.swapaxes(net.embed(words), 1, 2))
        return net.head(F.swapaxes(net.deconv(F.tanh(h)), 1, 2), 2)

    with chainer.using_config("dtype", dtype):
        links = {"conv": L.Convolution1D(64, 64, 3), "deconv": L.Deconvolution1D(64, 64, 3)}
        net = model_of(forward, embed=L.EmbedID(300, 64), head=L.Linear(64, 300), **links)
    net.head.W, words = net.embed.W, np.random.randint(300, size=(200, 6), dtype="i")
    small = cluster_weights(net, words, bits=3)
    proto = export(small, words)
    assert_close(run(proto, words), small(words))
    assert proto.ByteSize() < 300 * 64 + 2 * 64 * 64 * 3


def test_a_trace_keeps_no_activations():
    model, x = chainer.Sequential(F.tanh, F.square).repeat(50), randn(2, 100_000)
    tracemalloc.start()
    export(model, x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 80 * x.nbytes


def test_a_model_that_takes_a_gradient_itself():
    def force(x):
        with chainer.force_backprop_mode():
            return chainer.grad([x * x * x], [x], [x], enable_double_backprop=True)[0]

    x = randn(3, 4)
    assert_close(run(export(model_of(force), x), x), 3 * x**3)


def test_gpt2_stores_its_tied_head_once(monkeypatch):
    for name, size in {"WORDS": 2000, "POSITIONS": 8, "WIDTH": 24}.items():
        monkeypatch.setattr(gpt2, name, size)
    model, words = gpt2.GPT2(2), np.random.randint(2000, size=(5, 6), dtype="i")
    for param in model.params():
        param.array += randn(*param.shape) / 5
    proto = export(model, words[:1])
    assert_close(run(proto, words), model(words))
    assert proto.ByteSize() < 1.5 * model.word.W.array.nbytes + 4 * model.blocks.count_params()


@pytest.mark.parametrize("clustered", [False, True])
def test_a_transposed_view_is_stored_once_too(clustered):
    model, x = chainer.Sequential(L.Linear(300, 100), F.tanh, L.Linear(100, 300)), randn(99, 300)
    model[2].W.array = model[0].W.array.T
    model = cluster_weights(model, x, bits=3) if clustered else model
    proto = export(model, x[:1])
    assert_close(run(proto, x), model(x))
    assert proto.ByteSize() < (0.25 if clustered else 1.1) * model[0].W.array.nbytes


@pytest.mark.parametrize("opset", [7, 11, 21])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_clustered_model_exports_with_its_codes(device, dtype, opset, tmp_path):
    with chainer.using_config("dtype", dtype):
        model = chainer.Sequential(L.Linear(301, 201), F.relu, make_link("array", 201, 301))
    model[0].W.array[3, 4:7] = 0.6, -20, 20  # for codes that need one and two bytes
    x = randn(99, 301, dtype=dtype)
    small = cluster_weights(model.to_device(device), x, bits=3)
    proto = export(small, device.send(x[:1]), opset_version=opset)
    assert_close(run(proto, x), small(device.send(x)))
    each = {7: 2, 11: 1, 21: 0.5}[opset] + 0.2 + 0.025 * max(x.itemsize, 4)  # bytes
    assert proto.ByteSize() < small.count_params() * each

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "loaded.onnx")
    onnxruntime.InferenceSession(proto.SerializeToString(), options)
    left = {node.op_type for node in onnx.load(tmp_path / "loaded.onnx").graph.node}
    assert left.isdisjoint({"CumSum", "ScatterElements", "Transpose"})


@pytest.mark.parametrize("labels", [(), (np.zeros(2, "i"),)])
def test_a_classifier_exports_its_predictor(labels):
    model, x = L.Classifier(make_link("tile")), randn(2, 12)
    assert_close(run(export(model, (x, *labels)), x), model.predictor(x))


def test_a_network_for_images_of_any_size():
    def forward(x):
        pooled, places = F.max_pooling_2d(net.down(x), 2, return_indices=True)
        h = F.unpooling_2d(net.up(pooled), 2, cover_all=False)
        spread = F.upsampling_2d(pooled, places, 2, cover_all=False)
        return F.concat([F.resize_images(it, x.shape[2:]) for it in (h, spread)])

    down, up = L.Convolution2D(3, 4, 3, 2, 1), L.Deconvolution2D(4, 2, 4, 2, 1)
    net, x = model_of(forward, down=down, up=up), randn(2, 3, 21, 14)
    proto = export(net, randn(1, 3, 16, 16), input_shapes=("batch", 3, "height", "width"))
    assert_close(run(proto, x), net(x))


@pytest.mark.gpu
def test_an_lstm_on_a_gpu_that_is_not_the_current_one():
    if chainer.backends.cuda.cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    model, x = L.LSTM(6, 4).to_device("@cupy:1"), randn(3, 6)
    with pytest.warns(UserWarning, match="keeps a state"):
        proto = export(model, model.device.send(x))
    assert_close(run(proto, x), model.to_device("@numpy")(x))


def test_a_model_that_takes_only_multiples_of_a_size():
    def blocks(x):
        coarse = F.resize_images(F.average_pooling_2d(x, 8), x.shape[2:])
        return F.space2depth(x + coarse, 8)

    x, shapes = randn(1, 2, 24, 40), ("batch", 2, "height", "width")
    assert_close(
        run(export(model_of(blocks), randn(1, 2, 16, 16), input_shapes=shapes), x), blocks(x)
    )
    with pytest.warns(UserWarning, match="refused all the (other|far larger) sizes"):
        export(model_of(lambda x: x.reshape(1, 512)), randn(1, 2, 16, 16), input_shapes=shapes)
