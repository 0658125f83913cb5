"""A model that uses a link's W other than by calling the link."""

import contextlib
import functools

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import Sequential
from reference import assert_close, make_link, randn
from small_models import Model

from chainer_sharedlinear import share_weights, unshare_weights


def transposed(link, h):
    return F.linear(h, link.W.T)


def with_method(source, make=lambda: L.Linear(6, 6)):
    """A model that never calls the method ``other``."""
    names = {"chainer": chainer, "F": F, "np": np, "transposed": transposed}
    body = "".join(f"        {line}\n" for line in source.split("; "))
    exec(
        "class Net(chainer.Chain):\n"
        "    def forward(self, x): return self.stack[0](self.b(self.a(x)))\n"
        f"    def other(self, h):\n{body}",
        names,
    )
    return names["Net"](a=make(), b=make(), stack=chainer.ChainList(make()))


@pytest.mark.filterwarnings("error:.* names both")
@pytest.mark.parametrize(
    "source, named",
    [
        ("return F.linear(h, self.a.W.T)", {"/a"}),
        ("return h @ self['b'].W.array", {"/b"}),
        ("return self.stack[0].W.shape[1]", {"/stack/0"}),
        ("link = self.a; return self.b(h) + link.W[0]", {"/a", "/b"}),
        ("return (lambda: self.b.W)()", {"/b"}),
        ("return getattr(self.b, 'W')", {"/b"}),
        ("return [link.W for link in self.stack]", {"/stack/0"}),
        ("return (self.a if h else self.b).W", {"/a", "/b"}),
        ("return h.b.W", {"/b"}),
        ("return transposed(self.a, h)", {"/a"}),
        ("return h[: h.H, : h.W]", set()),
        ("return self.a(h)", set()),
    ],
)
def test_a_read_in_a_method_that_is_never_called(source, named):
    model, x = with_method(source), randn(20, 6)
    small = share_weights(model, x, max_error=1e9)
    assert {path for path, link in small.namedlinks() if type(link) is L.Linear} == named
    shared = with_method(source, lambda: make_link("tile", 6, 6))
    for path in ("/a", "/b", "/stack/0"):
        with warns_if(path in named, f"{path} is shared as asked, but Net.other names both"):
            assert share_weights(model, x, {path: 2}).count_params() == 108
    with warns_if(named, "gets a wider W.* but Net.other names both it and W"):
        assert unshare_weights(shared, x).count_params() == 126
    with pytest.raises(ValueError, match="pass samples") if named else contextlib.nullcontext():
        unshare_weights(shared)


def warns_if(expected, message):
    return pytest.warns(UserWarning, match=message) if expected else contextlib.nullcontext()


def test_another_class_may_have_a_W_of_its_own():
    class Gain(chainer.Link):
        def forward(self, x):
            return x * self.W

    class Noise:
        def draw(self):
            return self.W

    class Net(chainer.Chain):
        def build(self):
            return Gain(), Noise()

        def forward(self, x):
            return self.link(x)

    assert share_weights(Net(link=L.Linear(6, 2)), randn(9, 6), ratio=1.5).link.n_shares == 2


def weights(link):
    """Nothing in this code says which parameter it reads."""
    return max(link.params(), key=lambda param: param.ndim)


def reader(then):
    return Model(lambda m, x: then(m.encode, m.encode(x)), encode=L.Linear(12, 8))


@pytest.mark.parametrize(
    "then, cause",
    [
        (transposed, "reads its W other than by calling it"),
        (lambda link, h: F.linear(h, weights(link).T), "reads its W"),
        (lambda link, h: h * F.sum(weights(link)) if chainer.config.train else h, "reads its W"),
        (lambda link, h: h * weights(link)[:, 11], "fails once it is converted"),
        (lambda link, h: -h if isinstance(link, L.Linear) else h, "asks for its class"),
        (lambda link, h: h + np.random.default_rng().random(), "differ from run to run"),
    ],
)
def test_a_read_while_the_model_runs(device, then, cause):
    with pytest.raises(ValueError, match=f"cannot convert /encode: .*{cause}"):
        share_weights(reader(then).to_device(device), randn(100, 12), {"/encode": 3})


def test_a_read_on_a_path_that_only_the_converted_model_takes():
    def then(link, h):
        flat = len(h) > 8 and np.linalg.matrix_rank(h.array, 1e-3) < 8
        return h * F.sum(weights(link)) if flat else h

    with pytest.raises(ValueError, match=r"cannot convert /encode: .*reads its W"):
        share_weights(reader(then), randn(100, 12), {"/encode": 3})


@pytest.mark.parametrize(
    "route",
    [
        lambda link: lambda h: F.linear(h, link.W),
        lambda link: functools.partial(F.linear, W=link.W),
        lambda link: functools.partial(F.linear, W=link.W.array[::-1]),
    ],
)
def test_other_routes_to_the_weights(route):
    dense, shared = L.Linear(6, 6), make_link("tile", 6, 6)
    with pytest.raises(ValueError, match=r"reads its W|does more than call it"):
        share_weights(Sequential(dense, route(dense)), randn(9, 6), {dense: 2})
    with pytest.raises(ValueError, match=r"reads? its W"):
        unshare_weights(Sequential(shared, route(shared)))


@pytest.mark.parametrize("only_in_training", [False, True])
def test_unsharing_checks_by_samples(device, only_in_training):
    def normalised(model, x):
        reads = chainer.config.train or not only_in_training
        return model.link(x) / (F.sum(weights(model.link) ** 2) if reads else 1)

    model, x = Model(normalised, link=make_link("tile")).to_device(device), randn(9, 12)
    with pytest.raises(ValueError, match="cannot convert /link: the model reads its W"):
        unshare_weights(model, x)


def test_unsharing_accepts_a_harmless_read_once_it_has_samples():
    class Net(chainer.Chain):
        def forward(self, x):
            return self.link(F.cast(x, self.link.W.dtype))

    model, x = Net(link=make_link("array")), randn(9, 12)
    with pytest.raises(ValueError, match=r"unshare_weights\(model, x\)"):
        unshare_weights(model)
    assert_close(unshare_weights(model, x)(x), model(x))


def test_harmless_reads_and_dropout_are_accepted(device):
    model = reader(lambda link, h: F.cast(F.dropout(h), link.W.dtype) + link.b).to_device(device)
    x = randn(100, 12)
    np.random.seed(1)
    assert share_weights(model, x, {model.encode: 3}).encode.n_shares == 3
    assert np.random.rand() == np.random.RandomState(1).rand()
