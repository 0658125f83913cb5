"""Every tool runs a copy of the model, from the same state each time, and sees into F.forget."""

import types

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from helpers import needs
from reference import assert_close, randn, state
from small_models import Model, gap

from chainer_sharedlinear import cluster_weights, distill, share_weights, summary, unshare_weights
from chainer_sharedlinear.model.running import Batch, Runner
from chainer_sharedlinear.onnx import export

X = randn(200, 50)
STEPS = [
    lambda m, **options: cluster_weights(m, X, **options),
    lambda m, **options: share_weights(m, X, {m.b: 2}, **options),
    lambda m, **options: distill(m, m, X, epochs=1, **options),
    lambda m, **options: summary(m, m, X, **options),
    lambda m, **options: unshare_weights(m, X, **options),
]
EXPORT = pytest.param(lambda m: export(m, X[:2]), marks=needs("onnxruntime"))


def restless():
    def run(m, x):
        m.a.W.array *= 0.5
        m.a.b.array = m.a.b.array + 1
        m.mean += 1
        m.helper.calls[0].append(None)
        m.helper.count += 1
        return m.b(F.tanh(m.a(x - m.mean))) * len(m.helper.calls[0]) * m.helper.count

    model = Model(run, a=L.Linear(50, 60), b=L.Linear(60, 40))
    model.add_persistent("mean", np.zeros(50, "f"))
    model.helper = types.SimpleNamespace(calls=[[]], count=0)
    return model


@pytest.mark.filterwarnings("ignore:the model keeps a state")
@pytest.mark.parametrize("step", [*STEPS, EXPORT])
def test_no_tool_changes_a_model_that_writes_to_itself(step):
    model = restless()
    before = state(model)
    step(model)
    assert state(model) == before and vars(model.helper) == {"calls": [[]], "count": 0}


def test_each_batch_starts_from_the_models_state(device):
    model, x = restless().to_device(device), device.send(X)
    runner = Runner(model, None)
    first, second = runner(Batch(x)), runner(Batch(x))
    assert_close(second, first)
    assert_close(second, model(x))


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("use", [lambda m, x: m(x), lambda m, x: F.linear(x, m.a.W)])
def test_a_forward_that_ignores_its_model_is_refused(step, use):
    model = Model(lambda m, x: m.b(m.a(x)), a=L.Linear(50, 60), b=L.Linear(60, 40))
    with pytest.raises(ValueError, match="forward never runs the model that it is given"):
        step(model, forward=lambda _, x: use(model, x))


@needs("onnxruntime")
def test_a_lazy_model_is_not_exported_and_stays_lazy():
    link = L.Linear(5)
    with pytest.raises(ValueError, match=r"not trained: \['/W'\]"):
        export(link, X[:2])
    assert link.W.array is None


@pytest.mark.parametrize(
    "step", [cluster_weights, lambda m, x: distill(share_weights(m, x, ratio=3), m, x, epochs=2)]
)
def test_layers_inside_forget_shrink_as_they_do_outside(step):
    results = []
    for wrap in (lambda f, x: f(x), F.forget):
        np.random.seed(0)
        inner = chainer.Sequential(L.Linear(50, 60), F.tanh, L.Linear(60, 60))
        model = Model(lambda m, x: m.last(m.wrap(m.inner, x)), inner=inner, last=L.Linear(60, 40))
        model.wrap = wrap
        results.append(step(model, X))
        assert state(results[-1].inner[0]) != state(inner[0])
    assert gap(*results, X) < 1e-8


@pytest.mark.parametrize("forgotten", ["trunk", "label"])
def test_forget_hides_no_path_to_an_output_without_a_gradient(forgotten):
    def run(m, x):
        apply = lambda name, h: F.forget(m[name], h) if name == forgotten else m[name](h)  # noqa: E731
        h = apply("trunk", x)
        return F.argmax(apply("label", h), 1), m.value(h)

    model = Model(run, **{name: L.Linear(50, 50) for name in ("trunk", "label", "value")})
    small = cluster_weights(model, X)
    assert [key for key, it in state(small).items() if it != state(model)[key]] == ["value/W"]
