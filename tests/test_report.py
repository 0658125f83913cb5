"""The report, and the error that every step shares with it."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential
from helpers import correlated
from reference import host, make_link, randn
from small_models import Model, mlp

from chainer_sharedlinear import cluster_weights, save_shared, share_weights, summary
from chainer_sharedlinear.calibration import variance


def test_a_row_for_each_link_with_weights():
    tied = make_link("array", 12, 12)
    model = chainer.ChainList(
        tied, L.Convolution2D(2, 3, 2), L.EmbedID(10, 4), L.Linear(3), Sequential(F.relu)
    )
    model.append(chainer.Chain(again=tied))
    report = summary(model)
    assert report.layers == [
        ("/0", "SharedLinear", 3, 60, 32),
        ("/1", "Convolution2D", 1, 27, 32),
        ("/2", "EmbedID", 1, 40, 32),
        ("/3", "Linear", 1, 3, None),
    ]
    assert str(report).splitlines()[:8] == [
        "layer  class          n  parameters  bits",
        "/0     SharedLinear   3          60  32.0",
        "/1     Convolution2D  1          27  32.0",
        "/2     EmbedID        1          40  32.0",
        "/3     Linear         1           3  lazy",
        "total                           130",
        "",
        "parameters: 1.7x fewer than the dense model's 226",
    ]
    assert report.error is report.agreement is report.original_file_bytes is None


def test_against_the_original(device, tmp_path, monkeypatch):
    monkeypatch.setattr(variance, "CHUNK", 1000)
    model, x = mlp().to_device(device), correlated(700, 24)
    small = cluster_weights(share_weights(model, x, ratio=2), x, bits=12)
    report, (ours, theirs) = (
        summary(small, model, x),
        (host(m(device.send(x))) for m in (small, model)),
    )
    assert report.error == pytest.approx(np.mean((ours - theirs) ** 2 / theirs.var(0)), 1e-3)
    assert report.agreement == pytest.approx(np.mean(ours.argmax(1) == theirs.argmax(1)))
    for it, size in ((small, report.file_bytes), (model, report.original_file_bytes)):
        save_shared(tmp_path / "file", it)
        assert size == (tmp_path / "file").stat().st_size
    assert report.seconds > 0 and f"variance: {report.error:.3g}" in str(report)
    assert "time" in str(report) and "time" not in str(summary(small, model))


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
    expected = np.mean(((real[0] - real[1]) ** 2).mean(0) / real[1].var(0))
    assert compared(ours + mask, theirs + mask).error == pytest.approx(expected, 0.01)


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
