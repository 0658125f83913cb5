"""Sequences and images of any size."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from onnx_helpers import model_of, run, run_all
from reference import assert_close, randn

from chainer_sharedlinear import cluster_weights
from chainer_sharedlinear.onnx import export

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RNNS = [f"{way}{cell}" for cell in ("LSTM", "GRU", "RNNTanh", "RNNReLU") for way in ("", "Bi")]


def assert_same(proto, model, *inputs):
    names = (it.name for it in proto.graph.input)
    with chainer.using_config("train", False):
        expected = model(*map(chainer.Variable, inputs))
    for ours, theirs in zip(
        run_all(proto, **dict(zip(names, inputs))).values(), expected, strict=True
    ):
        assert_close(ours, theirs)


def make_rnn(kind):
    return getattr(L, f"NStep{kind}")(2, 4, 5, 0.5, initial_bias=chainer.initializers.Normal(1))


@pytest.mark.parametrize("opset", [7, 21])
@pytest.mark.parametrize("kind", RNNS)
def test_an_n_step_rnn_is_one_operator_a_layer_with_a_free_length(kind, opset):
    def forward(x):
        *states, ys = rnn(*[None] * rnn.n_cells, F.separate(x))
        return *states, F.stack(ys), ys[0][len(ys[0]) - 1]

    model = model_of(forward, rnn=(rnn := make_rnn(kind)))
    if opset < 8:
        model.forward = lambda x: forward(x)[:-1]
    proto = export(model, randn(3, 6, 4), input_shapes=(3, "time", 4), opset_version=opset)
    assert sum(it.op_type in ("LSTM", "GRU", "RNN") for it in proto.graph.node) == 2
    for length in (1, 100):
        assert_same(proto, model, randn(3, length, 4))
    assert "_call" not in vars(rnn)


@pytest.mark.parametrize("kind", RNNS)
def test_sequences_of_several_lengths_with_given_states(kind):
    def forward(h, *words):
        ends = np.cumsum([len(it) for it in words])[:-1]
        *states, ys = rnn(
            *(h, 2 * h)[: rnn.n_cells], F.split_axis(embed(F.concat(words, 0)), ends, 0)
        )
        return *states, *ys

    def inputs(*lengths):
        words = (np.random.randint(9, size=it, dtype="i") for it in lengths)
        return randn(2 * rnn.direction, 3, 5), *words

    rnn, embed = make_rnn(kind), L.EmbedID(9, 4)
    model, x = model_of(forward, rnn=rnn, embed=embed), inputs(3, 5, 2)
    proto = export(model, x, input_shapes=[x[0].shape, ("a",), ("b",), ("c",)])
    assert_same(proto, model, *inputs(1, 4, 20))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_clustered_rnn_on_a_batch_keeps_that_batch_size(dtype):
    with chainer.using_config("dtype", dtype):
        model = model_of(
            lambda x: [F.stack(rnn(None, F.separate(x))[1])], rnn=(rnn := L.NStepGRU(1, 64, 64, 0))
        )
    small, x = (
        cluster_weights(model, randn(40, 3, 64, dtype=dtype), bits=6),
        randn(3, 6, 64, dtype=dtype),
    )
    with pytest.warns(UserWarning, match="fixes a batch size.*a loop over the batch"):
        assert_same(export(small, x), small, x)


@pytest.mark.parametrize("new", [1, "new"])
@pytest.mark.parametrize(
    "positions",
    [
        lambda table, past, count: F.embed_id(np.arange(past, past + count), table),
        lambda table, past, count: F.embed_id(np.arange(count)[None] + past + 2, table),
        lambda table, past, count: table[past : past + count],
        lambda table, past, count: table[np.arange(past, past + count)],
    ],
)
@pytest.mark.parametrize("cached", [0, 4])
def test_a_decoder_step_with_a_cache(positions, new, cached):
    def step(x, cache):
        past, count = cache.shape[1], x.shape[1]
        h = link(x + positions(table, past, count), 2)
        keys = F.concat([cache, h])
        places = chainer.Variable(np.arange(keys.shape[1], dtype="f"))
        future = F.clip(places[None] - places[past:, None], 0, 1) * -1e4
        return F.matmul(F.softmax(F.matmul(h, keys, transb=True) + future, 2), keys), keys

    table, link = chainer.Variable(randn(99, 8)), L.Linear(8, 8)
    model, shapes = model_of(step, link=link), [("b", new, 8), ("b", "past", 8)]
    proto = export(model, (randn(1, 1, 8), randn(1, cached, 8)), input_shapes=shapes)
    for past in (0, 1, 30):
        assert_same(proto, model, randn(3, 1 if new == 1 else 6, 8), randn(3, past, 8))


@pytest.mark.parametrize("opset", [7, 21])
@pytest.mark.parametrize(
    "forward",
    [
        lambda x: F.average_pooling_2d(x, x.shape[2:]),
        lambda x: F.average_pooling_2d(x, x.shape[2:], stride=1),
        lambda x: F.max_pooling_2d(x, x.shape[2:]),
        lambda x: F.max_pooling_2d(x, (x.shape[2], 2)),
        lambda x: F.average_pooling_nd(
            F.max_pooling_2d(x, 2), (3, (x.shape[3] + 1) // 2), 1, (1, 0)
        ),
        lambda x: F.pad(x, ((0, 0), (0, 0), (3, 3), (3, 3)), "reflect"),
    ],
)
def test_whole_images_at_any_size(forward, opset):
    shapes, x = ("n", 3, "h", "w"), randn(2, 3, 13, 30)
    proto = export(model_of(forward), randn(1, 3, 8, 8), input_shapes=shapes, opset_version=opset)
    assert_close(run(proto, x), forward(x))
