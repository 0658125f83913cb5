"""shared_linear and its node, against the tiled formula."""

import itertools

import chainer
import chainer.functions as F
import numpy as np
import pytest
from chainer import gradient_check
from chainer.utils.type_check import InvalidType
from helpers import LAYOUTS, UNEVEN, check_against_formula
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, columns, host, make_pattern, randn

from chainer_sharedlinear import SharedLinearFunction, shared_linear
from chainer_sharedlinear.compute import cpu, plan


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    "batch, k, out_size, n",
    [
        (7, 4, 5, 3),
        (7, 4, 5, 8),
        (7, 6, 5, 1),
        (1, 1, 1, 2),
        (0, 4, 5, 3),
        (270, 100, 2, 40),  # an array pattern folds x in parts
        (600, 3, 4, 5),  # one product folds all rows
        (2, 900, 700, 2),  # each row is multiplied alone
        (9, 70, 200, 2),  # the product is turned round
        (400, 2, 300, 2),  # the bias rides in the product
        (1, 500, 450, 2),  # gW is a large outer product
        (500, 450, 1, 2),  # and so is gx
    ],
)
def test_both_orders_match_the_formula(device, order, kind, batch, k, out_size, n, bias):
    x, W = randn(batch, k * n, dtype="d"), randn(out_size, k, dtype="d")
    b = randn(out_size, dtype="d") if bias else None
    check_against_formula(device, x, W, b, make_pattern(kind, k * n, n))


@pytest.mark.parametrize("batch, width, n", [*UNEVEN, (270, 4001, 40)])
def test_widths_that_n_does_not_divide(device, order, kind, batch, width, n):
    x, W, b = (randn(*shape, dtype="d") for shape in ((batch, width), (4, -(-width // n)), (4,)))
    check_against_formula(device, x, W, b, make_pattern(kind, width, n), n=n)


DTYPES = st.sampled_from(["float16", "float32", "float64"])


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    batch=st.lists(st.sampled_from([0, 1, 2, 3, 7, 12]), min_size=1, max_size=2),
    k=st.integers(1, 9),
    n=st.integers(1, 7),
    out_size=st.integers(1, 9),
    split=st.booleans(),
    dtypes=st.tuples(DTYPES, DTYPES),
    bias=st.booleans(),
    kind=st.sampled_from(["tile", "repeat", "array"]),
    layout=st.sampled_from(sorted(LAYOUTS)),
)
def test_any_shape_dtype_and_layout(
    device, batch, k, n, out_size, split, dtypes, bias, kind, layout
):
    np.random.seed(0)
    x = randn(*batch, *((k, n) if split else (k * n,)), dtype=dtypes[0])
    W = randn(out_size, k, dtype=dtypes[1])
    b = randn(out_size, dtype=dtypes[0]) if bias else None
    pattern = make_pattern(kind, k * n, n)
    check_against_formula(device, x, W, b, pattern, len(batch), LAYOUTS[layout])


@pytest.mark.parametrize("x_shape, axes", [((4, 6), 1), ((2, 2, 3, 2), 2), ((6,), 1)])
@pytest.mark.parametrize("bias", [True, False])
def test_gradient_check_to_second_order(device, order, kind, x_shape, axes, bias):
    def layer(*inputs):
        return shared_linear(*inputs, n_batch_axes=axes, pattern=make_pattern(kind, 6, 3))

    shapes = [x_shape, (5, 2), (5,)][: 2 + bias]
    inputs, directions = ([device.send(randn(*s, dtype="d")) for s in shapes] for _ in range(2))
    gy = device.send(randn(*layer(*inputs).shape, dtype="d"))
    gradient_check.check_backward(layer, inputs, gy, atol=1e-7, rtol=1e-7)
    gradient_check.check_double_backward(layer, inputs, gy, directions, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3))[1:])
@pytest.mark.parametrize("as_graph", [False, True])
def test_inputs_that_need_no_gradient(order, needs, as_graph):
    arrays = randn(4, 6), randn(5, 2), randn(5)
    ours, theirs = (
        [chainer.Variable(a, requires_grad=need) for a, need in zip(arrays, needs)] for _ in "12"
    )
    F.sum(shared_linear(*ours) ** 2).backward(enable_double_backprop=as_graph)
    F.sum(F.linear(theirs[0], F.tile(theirs[1], (1, 3)), theirs[2]) ** 2).backward()
    for got, want, need in zip(ours, theirs, needs):
        if need:
            assert_close(got.grad, want.grad)
        else:
            assert got.grad is None


@pytest.mark.parametrize(
    "batch, width, out_size, n, tiles", [(100, 1000, 900, 10, False), (4096, 1024, 1, 8, True)]
)
def test_tiles_W_only_where_that_is_cheaper(monkeypatch, batch, width, out_size, n, tiles):
    x, W = randn(batch, width), randn(out_size, width // n)
    expected = x.astype("d").dot(np.tile(W.T, (n, 1)))
    calls, tile = [], cpu.tile
    monkeypatch.setattr(cpu, "tile", lambda a, layout: calls.append(a) or tile(a, layout))
    assert_close(SharedLinearFunction().apply((x, W))[0], expected)
    assert [a is W for a in calls] == [True] * tiles


def test_float16_block_sums_do_not_overflow(device, order, kind):
    x = chainer.Variable(device.send(np.full((2, 8), 30000, "e")))
    W = chainer.Variable(device.send(np.full((3, 2), 1 / 1024, "e")))
    y = shared_linear(x, W, pattern=make_pattern(kind, 8, 4))
    y.grad = device.send(np.full((2, 3), 1 / 64, "e"))
    y.backward()
    assert_close(y, np.full((2, 3), 8 * 30000 / 1024))
    assert_close(W.grad, np.full((3, 2), 8 * 30000 / 64))


@pytest.mark.parametrize("batch", [3, 600])
def test_a_nan_stays_in_its_own_sample(device, order, kind, batch):
    x = randn(batch, 12)
    x[1, 5] = np.nan
    y = shared_linear(*device.send((x, randn(4, 2))), pattern=make_pattern(kind, 12, 6))
    assert np.isnan(host(y)).tolist() == [[row == 1] * 4 for row in range(batch)]


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("batch", [3, 600])
def test_a_value_that_is_not_finite_stays_in_its_own_group(device, order, kind, batch, value):
    x, W = np.ones((batch, 12), "f"), chainer.Variable(device.send(np.ones((600, 3), "f")))
    x[1, 5], pattern = value, make_pattern(kind, 12, 4)
    with np.errstate(invalid="ignore"):
        y = shared_linear(device.send(x), W, pattern=pattern)
        F.sum(y).backward()
    expected_y, expected_gW = np.full(y.shape, 12.0), np.full(W.shape, 4.0 * batch)
    expected_y[1] = expected_gW[:, columns(pattern, 12, 4)[5]] = value
    np.testing.assert_array_equal(host(y), expected_y)
    np.testing.assert_array_equal(host(W.grad), expected_gW)


@pytest.mark.parametrize("backprop", [True, False])
def test_the_graph_is_the_one_that_apply_builds(backprop):
    x, W, facts = F.relu(chainer.Variable(randn(2, 6))), randn(5, 3), []
    with chainer.using_config("enable_backprop", backprop):
        for y in (shared_linear(x, W), *SharedLinearFunction().apply((x, W))):
            facts.append([y.rank, y.requires_grad, y.layout, type(y.creator), y.array.tolist()])
            if backprop:
                node = y.creator
                facts[-1] += [node.rank, node.input_layouts, node.output_layouts, node.label]
                facts[-1] += [(v.requires_grad, id(v.array)) for v in node.get_retained_inputs()]
                assert node.outputs[0]() is y.node and node.inputs[0] is x.node
    assert facts[0] == facts[1]


def test_plans_are_made_once_and_few_are_kept():
    W = randn(2, 1)
    for rows in [*range(plan.MOST_PLANS + 50), 5000, 5000]:
        shared_linear(np.ones((rows, 2), "f"), W)
    assert plan.remembered.cache_info() == (1, plan.MOST_PLANS + 51, *[plan.MOST_PLANS] * 2)


@pytest.mark.parametrize("backprop", [True, False])
@pytest.mark.parametrize("W, b", [((200, 4), (1,)), ((200, 4), (200, 1)), ((200, 1, 4), (200,))])
def test_shapes_are_checked_without_the_type_check(device, W, b, backprop):
    arrays = device.send((randn(2, 12), randn(*W), randn(*b)))
    with (
        chainer.using_config("type_check", False),
        chainer.using_config("enable_backprop", backprop),
        pytest.raises(InvalidType, match="has shape"),
    ):
        shared_linear(*arrays)


def test_a_plan_made_without_the_type_check_does_not_lift_it():
    arrays = randn(2, 6), randn(5, 3), randn(5, dtype="d")
    with chainer.using_config("type_check", False):
        shared_linear(*arrays)
    with pytest.raises(InvalidType, match="b is float64"):
        shared_linear(*arrays)


def test_W_may_not_change_its_shape_before_backward(device):
    x, W = (chainer.Variable(device.send(a)) for a in (randn(2, 6), randn(5, 3)))
    loss = F.sum(shared_linear(x, W))
    W.array = W.array[:, :1]
    with pytest.raises(InvalidType, match=r"still has shape \(5, 3\)"):
        loss.backward()


def test_a_width_that_32_bits_cannot_count_is_refused():
    with pytest.raises(ValueError, match="width is 2,147,483,648, and the limit is"):
        shared_linear(np.broadcast_to(np.float32(1), (1, 2**31)), randn(1, 2))


def test_calls_share_nothing(order):
    """Not their outputs, nor a copy of the weights, nor a pattern that has since changed."""
    x, W, pattern = randn(4, 6), randn(5, 3), np.array([0, 0, 1, 1, 2, 2])
    first = shared_linear(x, W, pattern=pattern)
    before = x @ W[:, pattern].T
    W *= 2
    pattern[:] = [2, 1, 0, 0, 1, 2]
    assert_close(shared_linear(x, W, pattern=pattern), x @ W[:, pattern].T)
    assert_close(first, before)


@pytest.mark.parametrize("backprop", [True, False])
@pytest.mark.parametrize(
    "x, W, b, message",
    [
        (randn(2, 7), randn(5, 3), None, r"multiple of W.shape\[1\], 3\n.*width 7"),
        (randn(0, 7), randn(5, 3), None, "width 7"),
        (randn(2, 0), randn(5, 3), None, "width 0"),
        (randn(2, 6, dtype="i"), randn(5, 3), None, "x is int32"),
        (randn(2, 6), randn(5, 3, dtype="i"), None, "W is int32"),
        (np.array(1, "f"), randn(5, 1), None, "0-D"),
        (randn(2, 6), randn(3), None, r"W has shape \(3,\)"),
        (randn(2, 6), randn(5, 3), randn(1), r"\(5,\)\n.*\(1,\)"),
        (randn(2, 6), randn(5, 3), randn(5, dtype="d"), "b is float64 and x is float32"),
    ],
)
def test_bad_operands(x, W, b, message, backprop):
    with (
        chainer.using_config("enable_backprop", backprop),
        pytest.raises(InvalidType, match=message),
    ):
        shared_linear(x, W, b)


def test_the_node_takes_two_or_three_inputs_and_a_2d_x():
    with pytest.raises(InvalidType, match=r"x.ndim == 2\n.*\(2, 3, 2\)"):
        SharedLinearFunction().apply((randn(2, 3, 2), randn(5, 3)))
    with pytest.raises(InvalidType, match="1 inputs"):
        SharedLinearFunction().apply((randn(2, 6),))


@pytest.mark.parametrize(
    "pattern, message",
    [
        ("tiles", "'tile', 'repeat' or an integer array, not 'tiles'"),
        (3, "not 3"),
        ([], r"shape \(0,\)"),
        ([[0, 1, 2], [0, 1, 2]], r"shape \(2, 3\)"),
        ([0.0, 1.0, 2.0] * 2, "integers, not float64"),
        ([True, False] * 3, "integers, not bool"),
        ([0, 1, 2] * 3, "9 entries, but there are 6 inputs"),
        ([0, 1, -1] * 2, "from -1 to 1"),
        ([0, 1, 2**40] * 2, f"from 0 to {2**40}"),
        ([0, 0, 0, 1, 2, 2], "3 columns 1 to 2 times, .* uses column 0 3 times"),
        ([0, 0, 0, 2, 2, 2], "skips column 1"),
        ([0, 1] * 3, "each of 3 columns 1 to 2 times, but it has 2 columns"),
    ],
)
def test_bad_patterns(pattern, message):
    with pytest.raises(ValueError, match=message):
        shared_linear(randn(2, 6), randn(5, 3), pattern=pattern)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint64", ">i4"])
def test_a_pattern_of_any_integer_type(dtype):
    x, W, pattern = randn(2, 6), randn(5, 3), np.array([2, 0, 1, 1, 0, 2])
    assert_close(shared_linear(x, W, pattern=pattern.astype(dtype)), x @ W[:, pattern].T)
