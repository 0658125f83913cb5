"""Puts a model's arrays into a graph: each once, and a clustered one as its codes."""

from typing import Any

import chainer
import numpy

from ..clustering import attached_grids
from ..clustering.grid import PAIRS, Grid
from ..internals import persistent_names
from ..model.outputs import ARRAYS, on_host
from ..model.ties import same_view, tied_groups, view_key
from ..model.walk import join, paths_of
from .builder import Builder
from .writing import check_size

PACKED_SINCE = 11  # the opset that has ScatterElements, and a TopK for the least values


class Parameters:
    """With ``stored``, their values go into the file. Otherwise they become inputs."""

    def __init__(self, model: chainer.Link, opset: int, stored: bool) -> None:
        self.stored = stored
        self.arrays: dict[str, Any] = {}  # by name, in the model's order
        self._grids: dict[str, Grid] = {}
        self._views: dict[Any, tuple[str, bool]] = {}  # each one's name, and if it is transposed
        for group in tied_groups(model):
            found = attached_grids.find(group) if stored and opset >= PACKED_SINCE else None
            if found:
                self._grids[_name(found[0].path)] = found[1]
            for place in [found[0], *group] if found else group:
                self._add(place.path, place.param.array)
        for link, path in paths_of(model).items():
            for name in sorted(persistent_names(link)):
                if isinstance(getattr(link, name), ARRAYS):
                    self._add(join(path, name), getattr(link, name))
        order = {_name(path): i for i, (path, _) in enumerate(model.namedparams())}
        self.names = sorted(self.arrays.keys() & order, key=order.__getitem__)  # of the parameters
        plain = (array for name, array in self.arrays.items() if name not in self._grids)
        check_size(sum(a.nbytes for a in plain) + sum(it.size // 2 for it in self._grids.values()))

    def _add(self, path: str, array: Any) -> None:
        name = _name(path)
        while name in self.arrays and not same_view(array, self.arrays[name]):
            name += "_"  # both /a_b and /a/b
        if view_key(array) not in self._views:
            self.arrays[name] = array
            self._views[view_key(array.T)] = name, True
            self._views[view_key(array)] = name, False

    def value(self, g: Builder, array: Any) -> str | None:
        """Its name in the graph, or ``None`` if it is not one of the model's arrays."""
        if view_key(array) not in self._views:
            return None
        name, transposed = self._views[view_key(array)]
        shape = self.arrays[name].shape
        if name in self._grids:
            name = g.once(name, lambda: g.reshape(_unpacked(g, self._grids[name]), *shape))
        elif name not in g.constants:
            (g.constants[name],) = on_host(self.arrays[name])
        return g.transpose(name, reversed(range(len(shape)))) if transposed else name


def _name(path: str) -> str:
    return "param" + path.replace("/", "_")


def _unpacked(g: Builder, grid: Grid) -> str:
    """The grid's matrix, by operators that onnxruntime runs once, as it loads the file.

    They work in int32 and float64, which a quantiser leaves alone.
    """
    pairs, wide, wider = grid.lists()

    def stored(values: numpy.ndarray) -> str:
        return g.cast(g.constant(values, values.dtype), numpy.int32, values.dtype)

    def with_marks_replaced(values: str, others: str, count: int) -> str:
        # The marks are the lowest values, and TopK gives ties in order. NonZero is not folded.
        _, places = g.op_with_outputs(2, "TopK", values, g.constant([count]), axis=0, largest=0)
        return g.op("ScatterElements", values, places, others)

    codes = g.reshape(g.op("Gather", g.constant(PAIRS, numpy.int32), stored(pairs)), -1)
    if len(wide):
        rest = stored(wide)
        if len(wider):
            rest = with_marks_replaced(rest, stored(wider), len(wider))
        codes = with_marks_replaced(codes, rest, len(wide))
    if grid.size % 2:
        codes = g.slice(codes, 0, 0, grid.size)
    W = g.cast(g.reshape(codes, len(grid.rows), -1), numpy.float64)
    for steps in (grid.rows[:, None], grid.columns):
        W = g.op("Mul", W, g.cast(g.constant(steps, steps.dtype), numpy.float64, steps.dtype))
    return g.cast(W, grid.dtype, numpy.float64)
