"""The parts of Chainer that setup.py mends. .ci/check_installs.py covers installing it."""

import subprocess
import sys

import chainer
import chainer.functions as F
import numpy as np
import pytest
from reference import assert_close

bundled = pytest.mark.skipif(
    "_chainer_sharedlinear_bundle" not in chainer.__file__, reason="this Chainer is the user's own"
)


@bundled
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


@bundled
def test_as_strided():
    x = chainer.Variable(np.arange(4, dtype="f"))
    y = F.as_strided(x, (3, 2), (1, 1))
    F.sum(y).backward()
    assert_close(y, np.array([[0, 1], [1, 2], [2, 3]]))
    assert_close(x.grad, np.array([1, 2, 2, 1]))


@bundled
def test_resize_images():
    y = F.resize_images(np.array([[[[0, 2], [4, 6]]]], "f"), (3, 3))
    assert_close(y[0, 0], np.array([[0, 1, 2], [2, 3, 4], [4, 5, 6]]))


@bundled
def test_caffe_models_open(tmp_path):
    from chainer.exporters import caffe
    from chainer.links.caffe import CaffeFunction

    dense, x = chainer.links.Linear(4, 3), chainer.Variable(np.ones((2, 4), "f"))
    caffe.export(dense, [x], str(tmp_path))
    model = CaffeFunction(str(tmp_path / "chainer_model.caffemodel"))
    (loaded,) = model.children()
    assert_close(loaded(x), dense(x))
