"""A copy is cut off from its original, however the model reaches its links."""

import functools
import io
import threading
import types
import weakref

import chainer
import chainer.links as L
import pytest
from chainer import Sequential
from reference import assert_close, host, randn, state
from small_models import Model

from chainer_sharedlinear import distill, load_shared, share_weights, unshare_weights
from chainer_sharedlinear.model import reach


class Helper:
    def __init__(self, link, lock=None):
        self.link, self.lock = link, lock

    def __call__(self, h):
        return self.link(h)


def through_globals(model):
    names = {"model": model}
    exec("def inner(h): return model.last(h)\ndef head(h): return inner(h)", names)
    return names["head"]


def recursive(model):
    def head(h, again=True):
        return head(h, False) if again else model.last(h)

    return head


ROUTES = {
    "closure": lambda m: lambda h: m.last(h),
    "closure over the link": lambda m: (lambda last: lambda h: last(h))(m.last),
    "default": lambda m: lambda h, last=m.last: last(h),
    "keyword": lambda m: lambda h, *, last=m.last: last(h),
    "partial": lambda m: functools.partial(lambda model, h: model.last(h), m),
    "partial of a closure": lambda m: functools.partial(lambda k, h: m.last(k * h), 1),
    "bound method": lambda m: m.last.__call__,
    "bound closure": lambda m: types.MethodType(lambda self, h: m.last(h), m),
    "helper": lambda m: Helper(lambda h: m.last(h)),
    "globals": through_globals,
    "recursive": recursive,
    "weak reference": lambda m: (lambda ref: lambda h: ref().last(h))(weakref.ref(m)),
    "proxy": lambda m: Helper(weakref.proxy(m.last)),
    "stray Sequential": lambda m: Sequential(lambda h: m.last(h)),
    "helper with a lock": lambda m: Helper(m.last, threading.Lock()),
    "closure with a lock": lambda m: Helper(lambda h: m.last(h), threading.Lock()),
    "parameter with a lock": lambda m: Helper(
        lambda h: m.last(h), (m.norm.gamma, threading.Lock())
    ),
    "mapping proxy": lambda m: (lambda it: lambda h: it[0](h))(types.MappingProxyType({0: m.last})),
    "dict values": lambda m: (lambda it: lambda h: next(iter(it))(h))({0: m.last}.values()),
    "built-in method": lambda m: (lambda get: lambda h: get("last")(h))({"last": m.last}.get),
}


def routed(route):
    model = Model(
        lambda m, x: m.head(m.norm(m.first(x))),
        first=L.Linear(12, 8),
        norm=L.BatchNormalization(8),
        last=L.Linear(8, 4),
    )
    model.head = route(model)
    return model


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_leads_to_the_copys_own_links(route):
    model, x, file = routed(ROUTES[route]), randn(60, 12), io.BytesIO()
    model.cleargrads()
    before = state(model)
    small = distill(share_weights(model, x, {model.last: 2}), model, x, epochs=1)
    assert state(model) == before and all(param.grad is None for param in model.params())
    chainer.serializers.save_npz(file, small)
    file.seek(0)
    with chainer.using_config("train", False):
        expected = small.last(small.norm(small.first(x)))
        for it in (small, load_shared(file, routed(ROUTES[route])), unshare_weights(small)):
            assert_close(it(x), expected)


@pytest.mark.parametrize(
    "route",
    [
        lambda m: functools.lru_cache()(lambda: m.last),
        lambda m: weakref.WeakValueDictionary(last=m.last),
        lambda m: (link for link in [m.last]),
    ],
)
def test_a_route_that_cannot_be_copied_is_refused_by_name(route):
    with pytest.raises(ValueError, match=r"through Model.head, at /, .* the original's /"):
        unshare_weights(routed(route))


def test_so_is_a_method_that_names_the_original():
    class Typo(chainer.Chain):
        def forward(self, x):
            return model.last(x)

    model = Typo(last=L.Linear(4, 2))
    with pytest.raises(ValueError, match=r"Typo\.forward"):
        unshare_weights(model)


def test_a_copied_function_sees_later_changes_to_its_other_variables():
    model, names, gain = L.Linear(3, 2), {"offset": 0}, 1
    names["model"] = model
    exec("def shifted(x): return model(x) + offset", names)
    model.shifted, model.scaled = names["shifted"], lambda x: model(x) * gain
    twin, x = unshare_weights(model), randn(2, 3)
    names["offset"], gain = 5, 3
    twin.W.array += 1
    assert_close(twin.shifted(x), twin(x) + 5)
    assert_close(twin.scaled(x), twin(x) * 3)


def test_what_owns_a_resource_is_not_copied_and_so_is_not_released():
    class Stream:
        def __init__(self):
            self.handle = 7

        def __del__(self):
            released.append(self.handle)

    model, released = L.Linear(4, 2), []
    model.config = {"stream": Stream(), "sizes": [4]}
    small = share_weights(Model(lambda m, x: m.link(x), link=model), randn(9, 4), {model: 1})
    assert small.link.config["stream"] is model.config["stream"] and not released
    assert small.link.config["sizes"] is not model.config["sizes"]


def test_what_all_layers_hold_is_walked_no_more_often_for_more_layers(monkeypatch):
    def walks(depth):
        model, seen = L.Linear(4, 4).repeat(depth), []
        for link in model:
            link.vocabulary = vocabulary
        monkeypatch.setattr(reach, "references", lambda it: seen.append(id(it)) or references(it))
        share_weights(model, randn(9, 4), {model[0]: 2})
        return seen.count(id(vocabulary))

    vocabulary, references = {"word": [1]}, reach.references
    assert 0 < walks(2) == walks(20)


@pytest.mark.parametrize("order", "CF")
def test_results_have_their_own_memory_and_keep_their_views(device, order):
    model = chainer.Chain(a=L.Linear(6, 4), b=L.Linear(4, 6), c=L.Linear(6, 2)).to_device(device)
    with chainer.using_device(device):
        model.a.W.array = model.a.W.array.copy(order)
    model.b.W.array, model.rows = model.a.W.array.T, model.a.W.array[1:3, ::2]
    before = state(model)
    twin = share_weights(
        model, randn(20, 6), {model.c: 2}, forward=lambda m, x: m.c(device.send(x))
    )
    with chainer.using_device(device):
        twin.a.W.array += 1
        twin.a.b.array += 1
    assert state(model) == before
    assert_close(twin.b.W, host(twin.a.W).T)
    assert_close(twin.rows, host(twin.a.W)[1:3, ::2])


def test_trying_training_mode_leaves_the_original_alone():
    def run(model, x):
        if chainer.config.train:
            model.gain.W.array *= 2
        return model.link(model.gain(x))

    model = Model(run, gain=L.Scale(W_shape=6), link=L.Linear(6, 3))
    before = state(model)
    small = share_weights(model, randn(20, 6), {model.link: 2})
    assert state(model) == before and state(small.gain) == state(model.gain)


def test_an_annotation_makes_no_class_attribute_reachable():
    class Net(chainer.Chain):
        made: list = []  # noqa: RUF012

    Net.made.append(Net(link=L.Linear(2, 2)))
    assert state(unshare_weights(Net.made[0])) == state(Net.made[0])


@pytest.mark.parametrize("held", ["", "model = link"])
def test_a_copied_closure_keeps_its_globals(held):
    names = {"link": L.Linear(3, 2), "SCALE": 3, "__package__": "json"}
    source = f"""
def make(link):
    def forward(x):
        from .decoder import PosInf
        class Local:
            scale = SCALE
        return {"model" if held else "link"}(x) * min(Local.scale, PosInf)
    link.scaled = forward
{held}
make(link)
"""
    exec(source, names)
    twin, x = unshare_weights(names["link"]), randn(2, 3)
    twin.W.array += 1
    assert_close(twin.scaled(x), 3 * twin(x))
