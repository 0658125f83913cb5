"""The report, and the error that every step shares with it."""

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential
from helpers import correlated
from reference import host, make_link, randn, squared_error
from small_models import mlp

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
    assert report.error == pytest.approx(squared_error(ours, theirs), 1e-3)
    assert report.agreement == pytest.approx(np.mean(ours.argmax(1) == theirs.argmax(1)))
    save_shared(tmp_path / "file", small)
    assert report.file_bytes == (tmp_path / "file").stat().st_size
    assert report.original_file_bytes == 4 * model.count_params()
    assert report.seconds > 0 and f"{report.error:.3g} on 700 samples" in str(report)
    assert "time" in str(report) and "time" not in str(summary(small, model))


def test_vectors_have_no_row():
    model = chainer.ChainList(L.Linear(4, 6), L.BatchNormalization(6), L.Linear(6, 2))
    report = summary(model)
    assert [it.path for it in report.layers] == ["/0", "/2"] and report.parameters == 56


def test_rows_that_no_sample_reached():
    model = Sequential(L.EmbedID(50, 4), L.Linear(4, 2))
    report = summary(model, model, np.arange(200, dtype="i") % 40)
    assert report.unseen_rows == {"/0/W": pytest.approx(0.2)}
    assert "rows of /0/W that no sample reached: 20.0%" in str(report)


def test_each_model_makes_about_one_pass_and_equal_work_is_not_timed():
    def forward(model, x):
        rows.append(len(x))
        return model(x)

    rows = []
    report = summary(mlp(), mlp(), randn(2000, 24), forward=forward)
    assert report.seconds is None and report.samples == 2000 and sum(rows) < 2.1 * 2000
