"""That max_error holds on new samples."""

import itertools

import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential
from helpers import correlated
from reference import host, randn, squared_error
from small_models import Model, mlp

from chainer_sharedlinear import cluster_weights, share_weights
from chainer_sharedlinear.calibration import streams
from chainer_sharedlinear.calibration.calibration import Calibration


@pytest.mark.parametrize("shrink, limit", [(cluster_weights, 0.003), (share_weights, 0.2)])
def test_few_samples_still_keep_the_limit(shrink, limit):
    def over_the_limit():
        model, (x, new) = mlp(), np.split(correlated(3040, 24), [40])
        small = shrink(model, x, max_error=limit)
        return squared_error(host(small(new)), host(model(new))) / limit

    ratios = np.array([over_the_limit() for _ in range(10)])
    assert sum(ratios > 1) <= 1 and ratios.max() < 2
    # Sharing moves in whole steps of n, so with this few samples it cannot use up the limit.
    assert np.median(ratios) > (0.25 if shrink is cluster_weights else 0)


def test_the_cap_on_activations_limits_only_what_is_fitted():
    calibration = Calibration(mlp(), randn(5000, 24), activations=1, for_bound=True)
    fitted, held = (
        [number for batch in part() for number in batch.numbers]
        for part in (calibration.training, calibration.validation)
    )
    assert len(fitted) < 100 and len(held) == 500 and not set(fitted) & set(held)


def test_too_few_batches_are_refused_with_the_number_needed():
    with pytest.raises(ValueError, match="gives 2; pass 20 or more batches"):
        cluster_weights(mlp(), (randn(50, 24) for _ in range(8)), loss=F.mean_squared_error)


def test_a_sorted_stream_is_sampled_from_end_to_end():
    kept = streams.drawn_evenly((np.full(10, i) for i in range(5000)), 2000)
    assert len(kept) == 200 and all(data[0] == number for number, data in kept)
    assert np.histogram([number for number, _ in kept], 5, (0, 5000))[0].min() > 25


def test_a_stream_that_is_sorted_by_class_keeps_the_limit_for_the_last_class():
    def batch(group):
        return randn(500, 60) * (np.arange(60) // 20 == group)

    model = L.Linear(60, 40)
    stream = (batch(group) for group, _ in itertools.product(range(3), range(30)))
    small, new = cluster_weights(model, stream), batch(2)
    assert squared_error(host(small(new)), host(model(new))) < 0.006


def test_an_expert_that_few_samples_reach_stays_exact(caplog):
    def run(m, x):
        rare, y = np.flatnonzero(x[:, 0] > 9), m.common(x)
        return F.scatter_add(y, rare, m.rare(x[rare])) if len(rare) else y

    model = Model(run, common=L.Linear(64, 64), rare=Sequential(L.Linear(64, 64)))
    x = randn(3000, 64)
    x[::500, 0] = 10
    caplog.set_level("INFO", "chainer_sharedlinear")
    small = cluster_weights(model, x)
    assert np.array_equal(small.rare[0].W.array, model.rare[0].W.array)
    assert not np.array_equal(small.common.W.array, model.common.W.array)
    assert any("/rare/0/W stays exact: the samples hardly" in it for it in caplog.messages)
    shared = share_weights(model, x, ratio=1.5)
    assert type(shared.rare[0]) is L.Linear and shared.common.n_shares > 1
