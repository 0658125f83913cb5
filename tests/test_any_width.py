"""Widths that n does not divide, through the link, its copies, files and conversion."""

import chainer
import chainer.links as L
import numpy as np
import pytest
from chainer import gradient_check
from chainer.utils.type_check import InvalidType
from helpers import COPIES, LAYOUTS, ODD, check_against_formula, correlated, error
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import (
    assert_acts_as_dense,
    assert_close,
    dense_twin,
    make_link,
    make_pattern,
    randn,
    state,
)

from chainer_sharedlinear import SharedLinear, SharedLinearFunction, shared_linear
from chainer_sharedlinear.compute import cpu_folds
from chainer_sharedlinear.layout import Layout
from chainer_sharedlinear.pattern import as_pattern


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.integers(1, 40), st.integers(0, 39), st.integers(0, 2), st.booleans())
def test_every_n_acts_as_dense(device, width, n, kind, lazy):
    np.random.seed(0)
    n = 1 + n % width
    link = make_link(["tile", "repeat", "array"][kind], width, 3, n, lazy).to_device(device)
    assert_acts_as_dense(link, randn(2, 3, width), 2)
    assert (link.in_size, link.W.shape) == (width, (3, np.ceil(width / n)))


@pytest.mark.parametrize("pattern", [[0, 0, 1, 2, 2, 0, 1], [2, 1, 1, 1, 0, 0, 0]])
def test_groups_of_any_sizes_to_second_order(device, order, pattern):
    with chainer.using_config("dtype", "d"):
        link = SharedLinear(7, 2, n_shares=3, pattern=pattern).to_device(device)
    assert_acts_as_dense(link, randn(4, 7, dtype="d"))
    x, gy, ggx, ggW = (device.send(randn(*s, dtype="d")) for s in ((4, 7), (4, 2), (4, 7), (2, 3)))
    gradient_check.check_double_backward(link, x, gy, ggx, link.W, ggW, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("how", COPIES)
def test_copies_keep_the_width(kind, how):
    twin = COPIES[how](make_link(kind, 127, n=2))
    assert twin.in_size == 127
    assert_acts_as_dense(twin, randn(4, 127))


def test_a_lazy_link_takes_the_width_from_its_source(transfer, kind):
    source, link, x = make_link(kind, 127, n=2), SharedLinear(5, n_shares=2), randn(4, 127)
    transfer(source, link)
    assert state(link) == state(source) and state(link)["in_size"][1] == 127
    assert_close(link(x), dense_twin(source)(x))


@pytest.mark.parametrize("widths", [(127, 128), (128, 127)])
def test_two_widths_with_one_shape_of_W_refuse_each_other(transfer, kind, widths):
    source, link = (make_link(kind, width, n=2) for width in widths)
    before = state(link)
    for receive in (transfer, lambda a, b: b.W.copydata(a.W), lambda a, b: b.addgrads(a)):
        with pytest.raises(ValueError, match=f"has in_size {widths[0]}.* {widths[1]}"):
            receive(source, link)
    with pytest.raises(InvalidType, match=f"in_size, {widths[1]}"):
        link(randn(2, widths[0]))
    assert state(link) == before


@pytest.mark.parametrize("initialW", [None, chainer.initializers.LeCunNormal()])
@pytest.mark.parametrize("n", [7, 100])
def test_outputs_start_at_the_dense_scale(initialW, n):
    link = SharedLinear(101, 4000, initialW=initialW, n_shares=n)
    for W in (link.W.array, link.copy("init").W.array):
        k = W.shape[1]
        assert (W - W.mean(1, keepdims=True)).var() * k / (k - 1) == pytest.approx(1 / 101, 0.1)


@pytest.mark.parametrize("width, n", [(23, 4), (10, 9), (127, 2), (25, 6)])
def test_shared_weights_come_back_exactly(kind, width, n):
    dense = make_link(kind, width, n=n).to_linear()
    link = SharedLinear.from_linear(dense, randn(50, width), n_shares=n)
    assert state(link.to_linear()) == state(dense)


def test_a_prime_width_converts_as_well_as_its_neighbour():
    x, W, errors = correlated(2000, 128), randn(20, 128), []
    for width in (127, 128):
        dense = L.Linear(width, 20, initialW=W[:, :width])
        link = SharedLinear.from_linear(dense, x[:1000, :width], n_shares=4)
        errors.append(error(link, dense, x[1000:, :width]))
    assert errors[0] < 1.15 * errors[1]


@pytest.mark.parametrize("width, n", [(12, 3), (13, 3), (784, 100)])
def test_the_function_and_from_params_follow_the_layout_that_W_carries(kind, width, n):
    link, x = make_link(kind, width, 5, n), randn(4, width)
    expected = dense_twin(link)(x)
    for options in ({}, {"pattern": link.pattern}):
        assert_close(shared_linear(x, link.W, link.b, **options), expected)
        assert_close(SharedLinearFunction(**options).apply((x, link.W, link.b))[0], expected)
        assert_close(SharedLinear.from_params(link.W, link.b, n_shares=n, **options)(x), expected)


def test_they_take_another_pattern_if_it_is_named():
    link, x = make_link("repeat"), randn(4, 12)
    expected = x @ np.tile(link.W.array, 3).T
    assert_close(shared_linear(x, link.W, pattern="tile"), expected)
    assert_close(
        SharedLinear.from_params(link.W, None, True, n_shares=3, pattern="tile")(x), expected
    )


@pytest.mark.parametrize("rows", [2, 300])
def test_an_infinite_input_stays_in_its_own_group(kind, rows):
    """Padding reads some real input again, and multiplying that by 0 would give NaN."""
    layout = Layout(7, 3, as_pattern(make_pattern(kind, 7, 3)))
    for j in range(7):
        x = np.zeros((rows, 7), "f")
        x[:, j] = np.inf
        expected = np.where(np.arange(3) == layout.columns[j], np.inf, 0)
        np.testing.assert_array_equal(cpu_folds.fold(x, layout), np.tile(expected, (rows, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("batch, width, out_size, n", ODD)
def test_padded_products_on_a_gpu(monkeypatch, order, kind, dtype, batch, width, out_size, n):
    from chainer_sharedlinear.compute import gpu

    for name, value in {"LARGE": 0, "COPY_COST": 1e-9, "TF32": True}.items():
        monkeypatch.setattr(gpu, name, value)
    shapes = (batch, width), (out_size, -(-width // n)), (out_size,)
    x, W, b = (randn(*shape, dtype=dtype) for shape in shapes)
    device, pattern = chainer.get_device("@cupy:0"), make_pattern(kind, width, n)

    def misaligned(a):
        return device.xp.concatenate((a.ravel()[:1], a.ravel()))[1:].reshape(a.shape)

    for layout in (LAYOUTS["contiguous"], misaligned):
        check_against_formula(device, x, W, b, pattern, layout=layout, n=n)


@pytest.mark.parametrize("out_size", [4, 8])
def test_an_array_pattern_with_few_outputs(device, order, out_size):
    x, W, b = randn(18, 61), randn(out_size, 13), randn(out_size)
    check_against_formula(device, x, W, b, make_pattern("array", 61, 5), n=5)


def test_an_infinity_stays_in_its_group_of_a_short_uneven_row():
    x, link = np.ones((300, 13), "f"), SharedLinear(13, 1, True, 1, n_shares=3, pattern="repeat")
    x[7, 4] = np.inf
    link.cleargrads()
    chainer.functions.sum(link(x)).backward()
    assert link.W.grad.tolist() == [[900, np.inf, 900, 900, 300]]
