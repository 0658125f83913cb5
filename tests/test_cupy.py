"""What a real CuPy and NVRTC can check with no GPU. .ci/check_installs.py runs these."""

import importlib
import os

import host_gpu
import pytest

cupy = (importlib.import_module if os.environ.get("REQUIRE_CUPY") else pytest.importorskip)("cupy")
gpu = importlib.import_module("chainer_sharedlinear.compute.gpu")


def compile_for_gpu(source, architecture, names=()):
    """Return the PTX."""
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy.cuda import nvrtc

    folders = find_nvidia_header_directory("cudart"), f"{cupy.__path__[0]}/_core/include"
    folders += tuple(f"{folders[1]}/cupy/_cccl/{name}" for name in ("libcudacxx", "thrust", "cub"))
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    for name in names:
        nvrtc.addNameExpression(program, name)
    options = [f"-arch=compute_{architecture}", "--std=c++17", *(f"-I{f}" for f in folders)]
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    return nvrtc.getPTX(program).decode()


@pytest.mark.parametrize("architecture", [75, 90])
def test_every_kernel_instance_compiles(architecture):
    names = [*gpu.FOLDS.values(), *gpu.TILES.values()]
    assert compile_for_gpu(gpu.SOURCE, architecture, names).count(".entry ") == len(names) == 10


def test_the_stand_in_has_only_cupys_names_and_numbers():
    def compare(ours, theirs):
        for name, value in vars(ours).items():
            real = getattr(theirs, name)
            if isinstance(value, int):
                assert value == real, name
            elif isinstance(value, type(host_gpu.cupy)):
                compare(value, real)

    compare(host_gpu.cupy, cupy)
    assert hasattr(cupy.cuda.MemoryPointer, "device_id") and hasattr(cupy.cuda.MemoryPointer, "ptr")
