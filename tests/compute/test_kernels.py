"""What a real CuPy and NVRTC can check with no GPU. .ci/check_installs.py runs these."""

import ast
import importlib
import inspect
import os
import re
from pathlib import Path

import chainer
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
    options = [
        f"-arch=compute_{architecture}",
        "--std=c++17",
        "-default-device",
        *(f"-I{f}" for f in folders),
    ]
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    return nvrtc.getPTX(program).decode()


@pytest.mark.parametrize("architecture", [75, 90])
def test_every_kernel_instance_compiles(architecture):
    names = [*gpu.FOLDS.values(), *gpu.TILES.values(), *gpu.PADS.values()]
    assert compile_for_gpu(gpu.SOURCE, architecture, names).count(".entry ") == len(names) == 12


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


@pytest.mark.parametrize(
    "module, name",
    [
        ("functions.loss.negative_sampling", "negative_sampling_calculate_gw"),
        ("links.loss.hierarchical_softmax", "binary_hierarchical_softmax_bwd"),
        ("functions.array.resize_images", "resize_images_interpolate_grad_bilinear"),
        ("functions.connection.embed_id", "embed_id_bwd"),
    ],
)
def test_chainers_float16_kernels_compile(module, name):
    """The kernel's text, inside a plainer version of what CuPy puts around it."""
    tree = ast.parse(inspect.getsource(importlib.import_module(f"chainer.{module}")))
    calls = (node.args for node in ast.walk(tree) if isinstance(node, ast.Call))
    texts = ([getattr(arg, "value", None) for arg in args] for args in calls)
    inputs, outputs, body, _ = next(text for text in texts if text[3:] == [name])
    parameters = re.sub(r"raw (\w+)", r"CArray<\1, 2, true, true>", f"{inputs}, {outputs}")
    headers = "complex", "carray", "float16", "atomics"
    source = "".join(f"#include <cupy/{h}.cuh>\n" for h in headers)
    source += "typedef float16 T; typedef int S; typedef int int32;\n"
    source += f"__global__ void kernel(ptrdiff_t i, {parameters}) {{ {body}; }}"
    assert ".entry " in compile_for_gpu(source, 90)


def test_chainer_calls_no_scatter_add_of_cupys():
    """Both forms are deprecated, in favour of add.at."""
    sources = (path.read_text("utf-8") for path in Path(chainer.__path__[0]).rglob("*.py"))
    assert not any(re.search(r"(cuda.cupyx|gx)\.scatter_add", text) for text in sources)
    assert callable(cupy.add.at)
