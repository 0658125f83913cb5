import sys
from pathlib import Path

import chainer
import numpy as np
import pytest
from chainer import serializers
from chainer.backends import cuda
from helpers import hdf5_case

from chainer_sharedlinear.compute import cpu, plan

# For the benchmarks. It goes last, so that an installed wheel is what gets tested.
sys.path.append(str(Path(__file__).parent.parent))


def why_no_gpu():
    """cuda.available is true even without a driver, so ask for a device."""
    if not cuda.available:
        return f"CuPy does not load: {cuda._resolution_error}"
    try:
        return None if cuda.cupy.cuda.runtime.getDeviceCount() else "no CUDA device"
    except RuntimeError as error:
        return f"no CUDA device answers: {error}"


def pytest_collectstart():
    np.random.seed(0)  # for the inputs that a file draws as it is imported


def pytest_collection_finish(session):
    """Skip GPU tests without a GPU, unless they are all that was asked for."""
    on_gpu = [item for item in session.items if item.get_closest_marker("gpu")]
    reason = why_no_gpu() if on_gpu else None
    if reason and "gpu" in session.config.option.markexpr and len(on_gpu) == len(session.items):
        pytest.exit(f"GPU tests were asked for, but {reason}", returncode=1)
    for item in on_gpu if reason else ():
        item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def seed():
    np.random.seed(0)
    plan.remembered.cache_clear()  # some tests change the rules that plans follow


@pytest.fixture(scope="session", params=["@numpy", pytest.param("@cupy:0", marks=pytest.mark.gpu)])
def device(request):
    return chainer.get_device(request.param)


@pytest.fixture(params=["tile", "repeat", "array"])
def kind(request):
    """A kind of pattern, for reference.make_pattern."""
    return request.param


@pytest.fixture(params=["fold x", "tile W"])
def order(request, monkeypatch):
    """Force one order of the product, whatever the shape."""
    for ops in (cpu, plan._gpu()) if cuda.available else (cpu,):
        monkeypatch.setattr(ops, "folding_is_cheaper", lambda *args: request.param == "fold x")


@pytest.fixture(params=["npz", hdf5_case("hdf5")])
def through_file(request, tmp_path):
    def transfer(source, target, strict=True):
        path = str(tmp_path / "model")
        if request.param == "npz":
            serializers.save_npz(path, source)
            serializers.load_npz(path, target, strict=strict)
        else:
            serializers.save_hdf5(path, source)
            import h5py

            with h5py.File(path, "r") as file:
                serializers.HDF5Deserializer(file, strict=strict).load(target)

    return transfer


@pytest.fixture(params=["strict", "not strict", "copyparams"])
def transfer(request, through_file):
    if request.param == "copyparams":
        return lambda source, target: target.copyparams(source, copy_persistent=False)
    return lambda source, target: through_file(source, target, request.param == "strict")
