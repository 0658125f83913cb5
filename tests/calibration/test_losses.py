"""The error, which every step and the report share."""

import chainer
import chainer.functions as F
import numpy as np
import pytest
from reference import randn, squared_error
from small_models import Model

from chainer_sharedlinear import summary


def compared(ours, theirs, **options):
    """The report on two models that look their outputs up."""
    small, model = (Model(lambda m, i, y=y: chainer.Variable(y[i])) for y in (ours, theirs))
    return summary(small, model, np.arange(len(ours)), **options)


@pytest.mark.parametrize("columns", [2, 200])
@pytest.mark.parametrize("offset", [0, 1e4, -1e4])
def test_each_column_counts_alike_whatever_its_unit_and_offset(columns, offset):
    theirs, units = randn(500, columns), np.float32([1000] + [1] * (columns - 1))
    ours = theirs + randn(500, columns) * (units == 1) / 2
    expected = np.mean((ours - theirs) ** 2 / theirs.var(0))
    scaled = (y * units + np.float32(offset) * (units > 1) for y in (ours, theirs))
    assert compared(*scaled).error == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("share", [0.01, 0.3, 0.9])
@pytest.mark.parametrize(
    "fills", [[-np.inf], [-1e9], [-1024], [-300], [1e6], [-1e4, -2e4], [-1e9, -1024]]
)
def test_a_mask_hides_no_error(fills, share):
    theirs, masked = randn(600, 5), np.random.rand(600, 5) < share
    ours, mask = (
        theirs + randn(600, 5) / 2,
        masked * np.nan_to_num(np.random.choice(fills, (600, 5)), neginf=1),
    )
    mask = np.where(np.isinf(fills[0]) & masked, -np.inf, mask).astype("f")
    real = [np.ma.masked_array(y, masked) for y in (ours, theirs)]
    assert compared(ours + mask, theirs + mask).error == pytest.approx(squared_error(*real), 0.01)


def test_the_divergence_and_the_agreement_of_sequences_of_logits():
    theirs = 3 * randn(50, 7, 11)
    ours = theirs + randn(50, 7, 11)
    p, q = (np.exp(y) / np.exp(y).sum(2, keepdims=True) for y in (theirs, ours))
    report = compared(ours, theirs, loss="softmax")
    assert report.error == pytest.approx((p * np.log(p / q)).sum(2).mean(), 1e-4)
    assert report.agreement == pytest.approx(np.mean(p.argmax(2) == q.argmax(2)))
    mean_error = compared(ours, theirs, loss=F.mean_absolute_error).error
    assert mean_error == pytest.approx(abs(ours - theirs).mean(), 1e-4)


def test_what_cannot_be_measured_is_unknown_or_infinite():
    labels = np.arange(40)
    report = compared(labels % 4, labels % 2)
    assert report.error is None and report.integer_agreement == 0.5 and "unknown" in str(report)
    assert compared(randn(40, 2) * np.nan, randn(40, 2)).error == np.inf
    assert "shapes differ" in str(compared(randn(40, 2), randn(40, 3)))


def test_a_common_offset_hides_no_error_in_logits():
    theirs = randn(500, 10) + 100 * randn(500, 1)
    ours = theirs + randn(500, 10)
    assert compared(ours, theirs).error == pytest.approx(1, 0.1)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_quiet_channel_counts_along_either_axis(axis):
    units = np.float32([1000, 1, 1, 1]).reshape(4, 1)
    theirs = randn(200, 4, 30) * units
    ours = theirs + randn(200, 4, 30) * (units == 1)
    error = compared(*(np.moveaxis(y, 1, axis) for y in (ours, theirs))).error
    assert error == pytest.approx(0.75, 0.05)


def test_equal_columns_have_no_second_reading():
    theirs = randn(500, 1) * np.float32([1, 1 + 1e-7, 1 - 1e-7])
    assert compared(theirs + randn(500, 3) / 10, theirs).error == pytest.approx(0.01, 0.2)


@pytest.mark.parametrize("count", [10, 100, 1000])
def test_the_bound_covers_the_true_error_and_narrows_with_more_samples(count):
    def bound():
        theirs = randn(count, 1)
        ours = theirs + randn(count, 1) * theirs.std()  # so that the true error is 1
        return compared(ours, theirs).bound

    bounds = np.array([bound() for _ in range(40)])
    assert np.mean(bounds < 1) <= 0.2 and np.median(bounds) < 1 + 8 / count**0.5


def test_the_bound_counts_samples_far_from_a_boundary():
    theirs = 20 * np.eye(10, dtype="f")[np.arange(200) % 10]
    report = compared(theirs + randn(200, 10), theirs, loss="softmax")
    assert report.error < 1e-6 and report.bound > 0.003
