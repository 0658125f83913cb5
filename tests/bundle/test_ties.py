"""A parameter that two links hold trains as one that a single link uses twice."""

import copy

import chainer
import chainer.functions as F
import chainer.links as L
import pytest
from chainer import optimizer_hooks, optimizers
from reference import assert_close, make_link, randn

X = randn(8, 12)


def tied(link):
    other = link.copy("copy")
    other.W, other.b = link.W, link.b
    return chainer.Sequential(link, F.tanh, other)


@pytest.mark.parametrize("optimizer", [optimizers.SGD, optimizers.Adam])
@pytest.mark.parametrize(
    "hook", [None, optimizer_hooks.WeightDecay(0.5), optimizer_hooks.GradientClipping(0.1)]
)
@pytest.mark.parametrize("make", [lambda: L.Linear(12, 12), lambda: make_link("tile", 12, 12)])
def test_steps_and_hooks(make, hook, optimizer):
    alone = make()
    model = tied(alone.copy("copy"))
    for target, forward in ((model, model), (alone, lambda x: alone(F.tanh(alone(x))))):
        trainer = optimizer().setup(target)
        if hook:
            trainer.add_hook(hook)
        for _ in range(3):
            trainer.update(lambda f: F.sum(f(X) ** 2), forward)
    assert_close(model[0].W, alone.W)


def test_addgrads():
    model = tied(L.Linear(12, 12))
    model.cleargrads()
    replica = copy.deepcopy(model)
    F.sum(replica(X)).backward()
    for times in (1, 2):
        model.addgrads(replica)
        assert_close(model[0].W.grad, times * replica[0].W.grad)
