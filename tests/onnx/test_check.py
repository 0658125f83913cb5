"""The check that export makes: it must refuse wrong graphs, and pass right ones."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from onnx_helpers import input_shapes, model_of, onnxruntime, run
from reference import assert_close, randn

from chainer_sharedlinear.onnx import export

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("length", [32, 33])
def test_a_graph_that_is_wrong_at_odd_or_even_sizes(length):
    def forward(x):
        return F.deconvolution_1d(down(x), down.W, None, 2, 1, outsize=x.shape[2:])

    down = L.Convolution1D(2, 4, 3, 2, 1)
    with pytest.raises(ValueError, match="outputs differ"):
        export(model_of(forward, down=down), randn(1, 2, length), input_shapes=("b", 2, "t"))


def test_a_graph_that_is_wrong_at_long_sizes():
    with pytest.raises(ValueError, match=r"differ .* \[\(2, 80, 3\)\]"):
        export(
            model_of(lambda x: F.mean(x[:, : min(x.shape[1], 50)], 1)),
            randn(1, 8, 3),
            input_shapes=("b", "t", 3),
        )


@pytest.mark.parametrize("dummy", [0, 1])
def test_a_value_that_was_baked_in_from_a_dummy_input(dummy):
    def forward(x):
        h = link(x)
        return h / np.maximum(1, np.linalg.norm(h.array, axis=1, keepdims=True) / 20)

    link = L.Linear(6, 5)
    with pytest.raises(ValueError, match="depends on the inputs' values"):
        export(model_of(forward, link=link), np.full((1, 6), dummy, "f"))


def recommender(masks):
    def forward(x):
        genres = genre(x[:, 1:]) * ((x.array[:, 1:, None] != 0).astype("f") if masks else 1)
        return F.sum(user(x[:, 0]) * F.sum(genres, 1), 1)

    user, genre = L.EmbedID(2000, 8), L.EmbedID(20, 8)
    return model_of(forward, user=user, genre=genre)


IDS = np.int32([[1500, 7, 3, 0, 0], [3, 9, 4, 12, 5], [1999, 1, 0, 0, 0]])


@pytest.mark.parametrize("rows", [1, 3])
def test_columns_of_ids_stay_valid(rows):
    model = recommender(masks=False)
    assert_close(run(export(model, IDS[:rows]), IDS), model(chainer.Variable(IDS)))
    with pytest.raises(ValueError, match="pass a mask"):
        export(recommender(masks=True), IDS[:rows])


def test_a_model_that_refuses_all_other_values_is_pointed_out():
    def forward(x):
        assert np.array_equal(x.array, example)
        return x * 2

    example = randn(8, 5)
    with pytest.warns(UserWarning, match="refused all the other values"):
        export(model_of(forward), example, input_shapes=example.shape)


def test_a_longest_length_is_pointed_out():
    table, x = chainer.Variable(randn(16, 3)), randn(4, 9, 3)
    model = model_of(lambda x: x + table[: x.shape[1]])
    with pytest.warns(UserWarning, match="refused all the far larger sizes of 't'"):
        proto = export(model, randn(1, 16, 3), input_shapes=("b", "t", 3))
    assert_close(run(proto, x), model(x))


def test_the_users_other_rows_are_checked():
    x = np.float32([[1, 2]] * 5 + [[3, 4]])
    model = model_of(lambda x: x * (1 + ((x.array @ [10, 1]) == 34).any()).astype("f"))
    with pytest.raises(ValueError, match="outputs differ"):
        export(model, x)


@pytest.mark.parametrize("fill", [-1e9, -np.inf])
def test_a_mask_on_the_outputs_that_the_example_does_not_show(fill):
    link = L.Linear(50, 50)
    model = model_of(lambda x: link(x) + np.where(x.array == -7, fill, 0).astype("f"), link=link)
    with pytest.raises(ValueError, match="outputs differ"):
        export(model, randn(2, 50))


def test_a_sigmoid_with_only_small_outputs():
    model = chainer.Sequential(L.Linear(784, 64), F.relu, L.Linear(64, 784), F.sigmoid)
    model[2].b.array[:] = np.random.uniform(-16, -4, 784)
    assert input_shapes(export(model, np.random.rand(1, 784).astype("f"))) == [("batch", 784)]


def test_a_class_token_that_is_traced_from_one_example():
    token, x = chainer.Variable(randn(1, 1, 8)), randn(5, 4, 8)
    model = model_of(lambda x: F.concat([F.broadcast_to(token, (len(x), 1, 8)), x]))
    assert_close(run(export(model, x[:1]), x), model(x))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_loud_noise_for_a_dummy_is_not_taken_for_an_error(dtype):
    def forward(x):
        for link in links:
            h = link(x, 2)
            x = x + F.matmul(F.softmax(F.matmul(h, x, transb=True) / 8, 2), h)
        return x

    with chainer.using_config("dtype", dtype):
        links = L.Linear(64, 64).repeat(2)
    proto = export(model_of(forward, layers=links), np.zeros((1, 20, 64), dtype))
    assert input_shapes(proto) == [("batch", 20, 64)]


def test_a_file_that_onnxruntime_cannot_load_is_pointed_out():
    with chainer.using_config("dtype", "float64"):
        model = L.Convolution2D(1, 2, 3)
    with pytest.warns(UserWarning, match=r"onnxruntime cannot load .* Chainer's Convolution2D"):
        export(model, randn(2, 1, 6, 6, dtype="d"))
    rois = np.float32([[0, 0, 0, 4, 4]])
    with pytest.raises(ValueError, match=r"onnxruntime cannot load .* Chainer's ROIPooling2D"):
        export(
            model_of(lambda x: F.roi_pooling_2d(x, rois, 2, 2, 1)),
            randn(1, 2, 8, 8),
            opset_version=22,
        )


def test_the_newest_opset_that_is_offered_loads():
    model, x = L.Linear(4, 3), randn(2, 4)
    with pytest.raises(ValueError, match=r"from 7 to \d+, not 99") as caught:
        export(model_of(pytest.fail), x, opset_version=99)
    proto = export(model, x, opset_version=int(str(caught.value).split()[-3][:-1]))
    assert onnxruntime.InferenceSession(proto.SerializeToString()).get_outputs()


CONFIG = {"missing": np.float32(-9999)}


@pytest.mark.parametrize("padding", [0, 1, -1, 4999])
@pytest.mark.parametrize("example", [[17, 4000, 23], [0, 0, 0]])
def test_a_baked_padding_mask_is_refused(device, padding, example):
    def bag(words):
        return F.sum(embed(words) * (words.array != padding).astype("f")[..., None], 1)

    embed = L.EmbedID(5000, 4).to_device(device)
    with pytest.raises(ValueError, match=r"outputs differ.*pass a mask"):
        export(model_of(bag, embed=embed), device.send(np.array([example], "i")))


@pytest.mark.parametrize(
    "real",
    [
        lambda a: a != 0,
        lambda a: a > 0,
        lambda a: a != -999,
        lambda a: a[:, :1] < 1e6,
        lambda a: abs(a) < 500,
        lambda a: np.not_equal(CONFIG["missing"], a),
        lambda a: ~np.isin(a, [-77, -88]),
    ],
)
def test_so_is_one_for_floats(real):
    with pytest.raises(ValueError, match="outputs differ"):
        export(model_of(lambda x: (x + 1) * real(x.array).astype("f")), np.full((2, 9), 3, "f"))


@pytest.mark.parametrize("beside", [0, -1e9, -np.inf, 1e9])
@pytest.mark.parametrize("dtype, error", [("float32", 0.01), ("float64", 1e-4)])
def test_a_small_error_is_noticed_beside_a_huge_value(beside, dtype, error):
    offset = np.array([0, 0, beside], dtype)
    export(model_of(lambda x: x + offset), randn(4, 3, dtype=dtype))
    with pytest.raises(ValueError, match="outputs differ"):
        export(model_of(lambda x: x + offset + error * x.array), randn(4, 3, dtype=dtype))


@pytest.mark.parametrize("last", [F.relu, F.sigmoid, F.softmax, lambda y: F.relu(y - 25)])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_rounding_is_not_taken_for_an_error(last, dtype):
    with chainer.using_config("dtype", dtype):
        net = chainer.Sequential(L.Linear(300, 300), F.relu).repeat(3)
        net.extend([L.Linear(300, 2000), lambda y: 30 * y, last])
    x = randn(1, 300, dtype=dtype)
    assert input_shapes(export(net, x)) == [("batch", 300)]


def test_one_wrong_integer_in_thousands_is_noticed():
    def forward(x):
        baked = np.zeros(x.shape, "f")
        baked[0, 0, int(x.array[0, 0, 0] > 0)] = 100
        return F.argmax(x + baked, 2)

    with pytest.raises(ValueError, match="outputs differ"):
        export(model_of(forward), randn(1, 5000, 2))


def test_a_graph_with_upsampling_is_still_checked():
    def forward(x):
        y = F.upsampling_2d(*F.max_pooling_2d(x, 2, return_indices=True), 2, outsize=(8, 8))
        return y + x.array / 10

    with pytest.raises(ValueError, match="outputs differ"):
        export(model_of(forward), randn(1, 2, 8, 8), input_shapes=(1, 2, 8, 8))
