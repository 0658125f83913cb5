"""SharedLinear's constructor, inputs, copies and errors, against L.Linear."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer.utils.type_check import InvalidType
from helpers import COPIES
from reference import (
    assert_acts_as_dense,
    assert_close,
    dense_twin,
    host,
    make_link,
    make_pattern,
    randn,
    state,
    step,
    sum_copies,
)

from chainer_sharedlinear import SharedLinear


def test_known_values_and_1d_input(device):
    W = np.array([[-0.2863, 0.5541], [-0.6269, 0.6557], [-0.3215, -0.1648]], "f")
    b = np.array([-0.0316, 0.4126, 0.4415], "f")
    link = SharedLinear.from_params(W, b, n_shares=1).to_device(device)
    for x, y in [([0, 1], [0.5225, 1.0683, 0.2766]), ([[2, 1]], [[-0.0502, -0.1855, -0.3664]])]:
        actual = host(link(device.send(np.array(x, "f"))))
        assert actual.shape == np.shape(y)
        np.testing.assert_allclose(actual, y, atol=2e-4)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("nobias", [False, True])
@pytest.mark.parametrize(
    "shape, axes", [((4, 12), 1), ((1, 12), 1), ((4, 3, 4), 1), ((1, 4, 12), 2), ((2, 3, 2, 6), 2)]
)
def test_acts_as_dense(device, kind, shape, axes, nobias, lazy):
    link = make_link(kind, lazy=lazy, nobias=nobias).to_device(device)
    assert link.in_size == (None if lazy else 12)
    assert_acts_as_dense(link, randn(*shape), axes)
    assert (link.in_size, link.out_size, link.n_shares, link.W.shape) == (12, 5, 3, (5, 4))
    assert link.count_params() == 5 * 4 + (0 if nobias else 5)


@pytest.mark.parametrize("initialW", [None, chainer.initializers.HeUniform(), 0.5])
def test_one_share_is_L_Linear_from_the_same_seed(initialW):
    np.random.seed(3)
    dense = L.Linear(6, 4, False, initialW, 2)
    np.random.seed(3)
    link = SharedLinear(6, 4, False, initialW, 2, n_shares=1)
    np.testing.assert_array_equal(link.W.array, dense.W.array)
    np.testing.assert_array_equal(link.b.array, dense.b.array)
    assert_acts_as_dense(link, randn(3, 6))


def test_one_argument_is_out_size_and_repr_follows():
    link = SharedLinear(5, n_shares=np.int64(3))
    text = "SharedLinear(in_size={}, out_size=5, nobias=False, n_shares=3, pattern='tile')"
    assert str(link) == repr(link) == text.format(None)
    assert link(randn(6)).shape == (5,)
    assert str(link) == text.format(6)
    assert len(str(make_link("array", width=3000))) < 120


def test_from_params_copies_its_arguments(kind):
    W, b = chainer.Variable(randn(5, 4)), randn(5)
    link = SharedLinear.from_params(W, b, n_shares=3, pattern=make_pattern(kind, 12, 3))
    assert_close(link.W, W)
    assert_close(link.b, b)
    assert link.in_size == 12 and not np.shares_memory(link.W.array, W.array)
    assert not SharedLinear.from_params(W, n_shares=3).b.array.any()
    assert SharedLinear.from_params(W, nobias=True, n_shares=3).b is None
    with pytest.raises(ValueError, match="b has 4 elements, but W has 5 rows"):
        SharedLinear.from_params(W, randn(4), n_shares=3)


@pytest.mark.parametrize(
    "shape, axes", [((0, 4), 1), ((0, 2, 2), 1), ((0, 3, 4), 2), ((3, 0, 4), 2)]
)
def test_empty_batch(device, kind, shape, axes):
    link = make_link(kind, 4, n=2, lazy=True).to_device(device)
    y, gx = step(link, randn(*shape), axes)
    assert (y.shape, gx.shape) == ((*shape[:axes], 5), shape)
    assert_close(link.W.grad, np.zeros((5, 2)))
    assert_close(link.b.grad, np.zeros(5))


def test_sum_of_a_batch_of_one_gives_gradients_of_their_own(device, order, kind):
    """F.sum hands back a read-only broadcast, and optimizer hooks write to gradients."""
    link, x = make_link(kind).to_device(device), device.send(randn(1, 12))
    dense = dense_twin(link)
    for layer in (link, dense):
        layer.cleargrads()
        F.sum(layer(x)).backward()
        for param in layer.params():
            param.grad *= 2
    assert_close(link.W.grad, sum_copies(dense.W.grad, link))
    assert_close(link.b.grad, dense.b.grad)


def test_float64_input_with_float32_weights(device, kind):
    link = make_link(kind, nobias=True).to_device(device)
    x = randn(4, 12, dtype="d")
    assert_acts_as_dense(link, x)
    assert (link(device.send(x)).dtype, link.W.grad.dtype) == ("float64", "float32")


def test_the_pattern_is_a_read_only_copy():
    given = make_pattern("array", 12, 3)
    link = SharedLinear(12, 5, n_shares=3, pattern=given)
    given[:] = 0
    np.testing.assert_array_equal(link.pattern, make_pattern("array", 12, 3))
    with pytest.raises(ValueError, match="read-only"):
        link.pattern[0] = 1
    with pytest.raises(AttributeError):
        link.pattern = "tile"


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("called", [False, True])
def test_copies(device, kind, how, called):
    link, x = make_link(kind, lazy=True).to_device(device), randn(4, 12)
    if called:
        step(link, x)
    twin = COPIES[how](link)
    assert twin.device == device
    assert_acts_as_dense(twin, x)
    assert link.in_size == (12 if called or how == "share" else None)
    assert_acts_as_dense(link, x)
    np.testing.assert_array_equal(twin.pattern, link.pattern)
    assert (twin.W.array is link.W.array) == (how == "share")
    same = how == "share" or (called and how != "init")
    assert np.array_equal(host(twin.W), host(link.W)) == same


@pytest.mark.parametrize("lazy", [False, True])
def test_to_device_and_back(device, kind, lazy):
    link, x = make_link(kind, lazy=lazy), randn(4, 12)
    y = link.to_device(device)(device.send(x))
    assert y.device == device
    assert_close(link.to_device("@numpy")(x), y)


@pytest.mark.parametrize(
    "args, n_shares, error, message",
    [
        ((6, 5), 10, ValueError, "n_shares must be from 1 to in_size, 6, not 10"),
        ((10**12, 1), 4, ValueError, "width is 1,000,000,000,000, and the limit is"),
        ((6, 5), 0, ValueError, "n_shares must be a positive integer, not 0"),
        ((6, 5), -1, ValueError, "not -1"),
        ((6, 5), 2.5, TypeError, "not 2.5"),
        ((6, 5), True, TypeError, "not True"),
        ((6.0, 5), 2, TypeError, "in_size must be"),
        ((6, 0), 2, ValueError, "out_size must be"),
        ((6, 5, False, randn(5, 6)), 2, ValueError, r"shape \(5, 6\).*needs shape \(5, 3\)"),
    ],
)
def test_bad_arguments(args, n_shares, error, message):
    with pytest.raises(error, match=message):
        SharedLinear(*args, n_shares=n_shares)


@pytest.mark.parametrize("type_check", [True, False])
@pytest.mark.parametrize("width", [4, 8, 13, 24])
def test_wrong_width(kind, width, type_check):
    with (
        chainer.using_config("type_check", type_check),
        pytest.raises(InvalidType, match=f"in_size, 12\n.*width {width}"),
    ):
        make_link(kind)(randn(2, width))


@pytest.mark.parametrize(
    "options, args, error, message",
    [
        ({}, [randn(2, 2)], ValueError, "from 1 to in_size, 2, not 3"),
        ({}, [randn(2, 0)], ValueError, "in_size must be a positive integer, not 0"),
        ({}, [randn(2, 12, dtype="i")], InvalidType, "x is int32"),
        ({}, [randn(2, 12, dtype="d")], InvalidType, "b is float32 and x is float64"),
        ({}, [np.array(1, "f")], InvalidType, "0-D"),
        ({}, [randn(2, 12), 0], ValueError, "n_batch_axes must be at least 1, not 0"),
        ({}, [randn(2, 12), 3], InvalidType, "x.ndim >= 3"),
        ({"pattern": [0, 1] * 3}, [randn(2, 12)], ValueError, "6 entries, but there are 12"),
        ({"initialW": randn(5, 12)}, [randn(2, 12)], ValueError, r"needs shape \(5, 4\)"),
    ],
)
def test_a_bad_first_input_leaves_a_lazy_link_lazy(options, args, error, message):
    link = SharedLinear(5, n_shares=3, **options)
    before = state(link)
    with pytest.raises(error, match=message):
        link(*args)
    assert link.in_size is None and state(link) == before


@pytest.mark.gpu
@pytest.mark.parametrize("lazy", [False, True])
def test_arrays_on_different_devices(lazy):
    link = make_link("tile", lazy=lazy).to_device("@cupy:0")
    before = state(link)
    with pytest.raises(TypeError, match=r"numpy.*cupy"):
        link(randn(2, 12))
    assert state(link) == before


@pytest.mark.parametrize("backprop", [True, False])
def test_without_the_type_check_dtypes_may_mix_as_in_L_Linear(backprop):
    link, x = make_link("tile", lazy=True), randn(2, 12, dtype="d")
    with (
        chainer.using_config("type_check", False),
        chainer.using_config("enable_backprop", backprop),
    ):
        assert_close(link(x), dense_twin(link)(x))
