"""The names and imports that patches/ mends. .ci/check_installs.py covers installing it."""

import subprocess
import sys
import types
import warnings
from importlib import metadata

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
import pytest
from chainer import testing, training
from helpers import needs
from packaging.requirements import Requirement
from reference import assert_close

from chainer_sharedlinear import load_shared


def test_imports_give_no_warnings():
    code = "import chainer, chainer.gradient_check, onnx_chainer, chainer_sharedlinear"
    # Not "-W error": Chainer would swallow a warning that is raised inside an optional import.
    done = subprocess.run([sys.executable, "-W", "always", "-c", code], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_importing_us_changes_nothing_in_chainer_or_numpy():
    code = """
import chainer, numpy
spaces = chainer, chainer.functions, chainer.links, chainer.FunctionNode, chainer.Link, numpy
def look():
    return [{k: id(v) for k, v in vars(space).items()} for space in spaces]
before = look()
import chainer_sharedlinear
assert look() == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_as_strided():
    x = chainer.Variable(np.arange(4, dtype="f"))
    y = F.as_strided(x, (3, 2), (1, 1))
    F.sum(y).backward()
    assert_close(y, np.array([[0, 1], [1, 2], [2, 3]]))
    assert_close(x.grad, np.array([1, 2, 2, 1]))


def test_resize_images():
    y = F.resize_images(np.array([[[[0, 2], [4, 6]]]], "f"), (3, 3))
    assert_close(y[0, 0], np.array([[0, 1, 2], [2, 3, 4], [4, 5, 6]]))


def test_caffe_models_open(tmp_path):
    from chainer.exporters import caffe
    from chainer.links.caffe import CaffeFunction

    dense, x = chainer.links.Linear(4, 3), chainer.Variable(np.ones((2, 4), "f"))
    caffe.export(dense, [x], str(tmp_path))
    model = CaffeFunction(str(tmp_path / "chainer_model.caffemodel"))
    (loaded,) = model.children()
    assert_close(loaded(x), dense(x))


def test_the_version_is_labelled_and_still_meets_a_pin():
    assert chainer.__version__ == metadata.version("chainer") == "7.8.1+sharedlinear"
    assert Requirement("chainer==7.8.1").specifier.contains(chainer.__version__)


@pytest.mark.parametrize(
    "requirement, met", [("numpy>=1.10", True), ("numpy<1", False), ("no-such-thing", False)]
)
def test_with_requires(requirement, met):
    for decorate, runs in ((testing.with_requires, met), (testing.without_requires, not met)):
        assert getattr(decorate(requirement)(lambda: 0), "__unittest_skip__", False) != runs


def test_categorical_log_prob():
    p = np.array([[0.2, 0.8], [0.6, 0.4]], "f")
    log_p = chainer.distributions.Categorical(p).log_prob(np.array([1, 0]))
    assert_close(log_p, np.log([0.8, 0.6]))


def test_float16_sparse_matmul():
    a, b = np.array([[0, 2], [3, 0]], "e"), np.array([[1, 2], [3, 4]], "e")
    y = F.sparse_matmul(chainer.utils.to_coo(a), b)
    assert y.dtype == "e" and y.array.tolist() == [[6, 8], [3, 6]]


def test_minus_one_pads_unsigned_arrays(device):
    rows = device.send([np.ones(1, "u1"), np.ones(2, "u1")])
    assert F.pad_sequence(rows, padding=-1).array.tolist() == [[1, 255], [1, 1]]
    assert chainer.dataset.concat_examples(rows, padding=-1).tolist() == [[1, 255], [1, 1]]


@needs("h5py")
def test_strings_in_hdf5(tmp_path):
    source, target = chainer.Link(), chainer.Link()
    source.add_persistent("text", "abç")
    target.add_persistent("text", "")
    chainer.serializers.save_hdf5(tmp_path / "m.h5", source)
    chainer.serializers.load_hdf5(tmp_path / "m.h5", target)
    assert target.text == "abç"
    assert load_shared(tmp_path / "m.h5", target).text == "abç"


def test_no_deprecated_calls():
    def count(array):
        array[...] = np.arange(array.size).reshape(array.shape) + array.ndim

    with warnings.catch_warnings():
        warnings.simplefilter("error", DeprecationWarning)
        warnings.filterwarnings("ignore", ".*use of fork")  # Python's own start method
        padded = chainer.dataset.concat_examples([np.ones(1), np.ones(2)], padding=0)
        assert padded.tolist() == [[1, 0], [1, 1]]
        assert F.fix(np.array([-1.5, 1.5], "f")).array.tolist() == [-1, 1]
        maxout = chainer.links.Maxout(1, 1, 2, count, count).linear
        assert (maxout.W.array.tolist(), maxout.b.array.tolist()) == ([[3], [4]], [2, 3])
        with chainer.iterators.MultiprocessIterator([1, 2], 2, shuffle=False, n_processes=1) as it:
            assert next(it) == [1, 2]


@needs("h5py")
def test_a_log_report_goes_into_an_hdf5_snapshot(tmp_path):
    def make_trainer():
        optimizer = chainer.optimizers.SGD().setup(L.Classifier(L.Linear(2, 2)))
        data = chainer.iterators.SerialIterator([(np.ones(2, "f"), 0)], 1)
        trainer = training.Trainer(
            training.StandardUpdater(data, optimizer), (2, "epoch"), tmp_path
        )
        trainer.extend(training.extensions.LogReport())
        return trainer

    first, second = make_trainer(), make_trainer()
    first.run()
    chainer.serializers.save_hdf5(tmp_path / "snapshot.h5", first)
    chainer.serializers.load_hdf5(tmp_path / "snapshot.h5", second)
    logs = [trainer.get_extension("LogReport").log for trainer in (first, second)]
    assert logs[0] == logs[1] and len(logs[0]) == 2


@needs("h5py")
def test_what_hdf5_cannot_hold_gets_its_own_error(tmp_path, capsys):
    with pytest.raises(TypeError, match="HDF5"):
        chainer.serializers.save_hdf5(tmp_path / "a.h5", {"a": np.array([{}], object)})
    assert '"/a"' in capsys.readouterr().err


@pytest.mark.parametrize("size", [None, 3])
def test_layer_normalization_takes_arrays(size):
    gamma, beta, x = np.array([[1, 2, 3], [4, 5, 6], [0, 2, 7]], "f")
    y = L.LayerNormalization(size, initial_gamma=gamma, initial_beta=beta)(x[None])
    assert_close(y[0], (x - x.mean()) / x.std() * gamma + beta)


def test_micro_average_takes_an_array_of_one_number():
    trainer = types.SimpleNamespace(observation={"hits": np.array([3]), "all": 4})
    with chainer.Reporter().scope(seen := {}):
        training.extensions.MicroAverage("hits", "all", "mean", lambda _: True)(trainer)
    assert seen == {"mean": 0.75}
