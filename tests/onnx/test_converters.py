"""Each function that can be exported, with each of its arguments, against Chainer's own values."""

import re
from pathlib import Path

import chainer
import chainer.functions as F
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_helpers import model_of, run, run_all
from reference import assert_close, randn
from scipy import special

from chainer_sharedlinear.model.outputs import leaves
from chainer_sharedlinear.onnx import export
from chainer_sharedlinear.onnx.converters import CONVERTERS

pytestmark = pytest.mark.filterwarnings("ignore:batch_matmul is deprecated")

# A line of the table is a call on these inputs, after the first opset that has it if that is not 7.
# `w(...)` is a constant of that shape.
SHAPES = {
    "m": (4, 6),
    "s": (2, 5, 6),
    "x": (2, 4, 7, 6),
    "v": (2, 4, 5, 4, 6),
    "t": (4,),
    "k": (4, 6),
}
TABLE = Path(__file__).with_name("calls.txt")


def lines():
    for line in TABLE.read_text(encoding="utf-8").splitlines():
        since, _, call = line.partition(": ") if line.partition(":")[0].isdigit() else (7, "", line)
        yield int(since), call


def as_model(call):
    """The model, and a function that draws its inputs."""

    def forward(**inputs):
        rng = np.random.default_rng(0)
        return eval(
            code,
            {"F": F, "np": np, "w": lambda *it: np.asarray(rng.normal(size=it), "f"), **inputs},
        )

    def draw():
        drawn = {name: randn(*SHAPES[name]) for name in names}
        special = {"t": np.random.permutation(4).astype("i"), "k": randn(4, 6) > 0}
        return {name: special.get(name, a) for name, a in drawn.items()}

    code = compile(call, "call", "eval")
    names = [name for name in SHAPES if re.search(rf"\b{name}\b", call)]
    return model_of(forward), draw


def check(call, opset):
    model, draw = as_model(call)
    x = draw()
    proto = export(
        model,
        draw(),
        input_names=list(x),
        opset_version=opset,
        input_shapes=[a.shape for a in x.values()],
    )
    with chainer.using_config("train", False):
        expected = leaves(model(**{name: chainer.Variable(a) for name, a in x.items()}))
    actual = list(run_all(proto, **x).values())
    assert [y.dtype for y in actual] == [y.dtype for y in expected]
    for ours, theirs in zip(actual, expected):
        assert_close(ours, theirs, "float32")
    return proto


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 17, 18])
@pytest.mark.parametrize(
    "since, call",
    list(lines()),
    ids=lambda it: str(it)[:40],
)
def test_values(since, call, opset):
    if opset >= since:
        check(call, opset)
    else:
        with pytest.raises(
            ValueError, match=r"cannot export Chainer's \w+: it needs opset \d+ or later"
        ):
            check(call, opset)


def test_functions_that_the_bundle_mends():
    check("F.permutate(s, np.int32([1, 2, 0, 4, 3]), -2)", 17)
    check("F.sign(m), F.floor(3 * m), F.ceil(3 * m), F.fix(3 * m)", 17)


def test_the_table_covers_every_converter():
    class Seen(chainer.FunctionHook):
        def forward_preprocess(self, function, arrays):
            seen.add(type(getattr(function, "function", function)).__name__)

    seen = {"SharedLinearFunction", "Sign", "Floor", "Ceil", "Fix", "NStepRNN"}  # tested apart
    seen |= {"Dropout", "RsqrtGPU", "MaxPooling2D", "Shape"}  # in training, on a GPU, or faked
    for _, call in lines():
        model, draw = as_model(call)
        with Seen():
            model(**{name: chainer.Variable(a) for name, a in draw().items()})
    assert not CONVERTERS.keys() - seen


@pytest.mark.parametrize(
    "call, message",
    [
        ("F.inv(m[:, :4])", "Inv: there is no converter"),
        ("F.pad(m, 1, 'mean')", "Pad: ONNX cannot pad in the mode 'mean'"),
        ("F.pad(m, 1, 'constant', constant_values=(1, 2))", r"Pad: .* not \[1, 2\]"),
        ("F.transpose_sequence([m, m[:2]])", r"TransposeSequence: .* one length, not \[2, 4\]"),
        ("F.max_pooling_2d(x[..., :5], 3, 3, 1)", "MaxPoolingND gives other"),  # -inf in padding
        ("F.where(m.array > 0, m, m * 0)", "Where is given a constant.*pass a mask"),
    ],
)
def test_what_cannot_be_exported_is_named(call, message):
    with pytest.raises(ValueError, match=f"Chainer's {message}"):
        check(call, 17)


@pytest.mark.parametrize("opset", [7, 17])
def test_dropout_in_a_training_graph(opset):
    with pytest.warns(UserWarning, match="cannot be checked"):
        proto = export(
            model_of(lambda x: F.dropout(x, 0.75)), randn(50, 50), train=True, opset_version=opset
        )
    y = run(proto, np.ones((50, 50), "f"))
    assert set(y.ravel().tolist()) == ({0, 4} if opset > 11 else {1})  # older runtimes never drop


@pytest.mark.parametrize("dtype, tolerance", [("float32", 3e-5), ("float64", 1e-11)])
@pytest.mark.parametrize(
    "name, values",
    [
        ("log1p", [-1, -0.999, -0.5, -1e-20, 0, 1e-8, 1e-4, 0.7, 1e30, np.inf]),
        ("expm1", [-np.inf, -30, -1e-8, 0, 1e-20, 1e-3, 1, 80, np.inf]),
        ("erfc", [-np.inf, -3, -1e-3, 0, 0.5, 2, 4, 9, 1e9, np.inf]),
        ("ndtr", [-np.inf, -12, -6, -1, 0, 3, 40, np.inf]),
    ],
)
def test_tails_keep_their_digits(name, values, dtype, tolerance):
    x = np.array([values], dtype)
    proto = export(model_of(getattr(F, name)), np.full_like(x, 0.5) + np.eye(*x.shape, dtype=dtype))
    np.testing.assert_allclose(run(proto, x), getattr(special, name)(x.astype("d")), tolerance)


@pytest.mark.parametrize("opset", [7, 21])
@pytest.mark.parametrize("function", [F.softmax_cross_entropy, F.select_item])
def test_a_masked_logit_of_another_class_does_no_harm(function, opset):
    x, t = randn(4, 5), np.arange(4, dtype="i")
    proto = export(model_of(function), (x, t), opset_version=opset)
    x[:, 4] = -np.inf
    assert_close(run(proto, x, t), function(x, t))


def test_a_float16_cross_entropy_is_summed_in_float32():
    """onnxruntime would widen by itself, so the reference evaluator runs this."""
    x, t = randn(1, 21, 160, 160, dtype="e"), np.random.randint(21, size=(1, 160, 160), dtype="i")
    proto = export(model_of(F.softmax_cross_entropy), (x, t), input_shapes=[x.shape, t.shape])
    (y,) = ReferenceEvaluator(proto).run(None, {"Input_0": x, "Input_1": t})
    assert_close(y, F.softmax_cross_entropy(x.astype("d"), t), "float16")


def test_nearest_resizing_picks_chainers_pixels_at_any_size():
    model = model_of(lambda x: F.resize_images(x, (28, 3 * x.shape[3]), mode="nearest"))
    proto = export(model, randn(1, 1, 32, 32), input_shapes=("n", 1, "h", "w"))
    for size in range(1, 120):
        x = randn(1, 1, size, size)
        np.testing.assert_array_equal(run(proto, x), model(x).array)


@pytest.mark.parametrize("bins", [2, 7, 13])
def test_regions_have_chainers_corners_and_bins(bins):
    model, x = (
        model_of(lambda x, rois: F.roi_pooling_2d(x, rois, bins, 3, 1 / 16)),
        randn(2, 2, 60, 60),
    )
    rois = 8 * np.random.randint(-5, 130, (300, 5)).astype("f")
    rois[:, 0] = np.arange(300) % 2
    proto = export(model, (x, rois[:3]), input_shapes=[x.shape, ("regions", 5)])
    np.testing.assert_array_equal(run(proto, x, rois), model(x, rois).array)


def test_a_strided_constant():
    table, x = randn(100, 2), randn(3, 100)
    assert_close(run(export(model_of(lambda x: x - table[:, 0]), x), x), x - table[:, 0])
