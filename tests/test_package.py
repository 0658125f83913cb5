"""No circle of imports, between modules or between the tools' folders."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import chainer_sharedlinear

PACKAGE = Path(chainer_sharedlinear.__file__).parent
ORDER = [
    "fitting",
    "model",
    "calibration",
    "sharing",
    "clustering",
    "distillation",
    "files",
    "onnx",
]


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


def imports():
    modules = {name_of(path): path for path in PACKAGE.rglob("*.py")}
    for module, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                relative = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(relative, module.rpartition(".")[0])
                for alias in node.names:
                    options = f"{source}.{alias.name}", source, f"{source}.__init__"
                    target = next(it for it in options if it in modules)
                    if target != module:
                        yield module, target


def test_modules():
    sorter = graphlib.TopologicalSorter()
    for module, target in imports():
        sorter.add(module, target)
    assert len(list(sorter.static_order())) > 50


def test_folders():
    for module, target in imports():
        ours, theirs = module.split(".")[1], target.split(".")[1]
        if ours in ORDER:
            assert theirs not in [*ORDER[ORDER.index(ours) + 1 :], "report"], module
