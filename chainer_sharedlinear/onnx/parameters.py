"""Puts a model's arrays into a graph: each once, and a clustered one as its codes."""

from typing import Any

import chainer

from ..clustering import attached_grids
from ..clustering.grid import Grid
from ..internals import persistent_names
from ..model.outputs import ARRAYS, on_host
from ..model.ties import same_view, tied_groups, view_key
from ..model.walk import join, paths_of
from .builder import Builder
from .codes import Codes, Factors, as_floats
from .writing import check_size


class Parameters:
    """With ``stored``, their values go into the file. Otherwise they become inputs."""

    def __init__(self, model: chainer.Link, opset: int, stored: bool) -> None:
        self.stored = stored
        self.arrays: dict[str, Any] = {}  # by name, in the model's order
        self.grids: dict[str, tuple[Grid, Codes]] = {}
        self._views: dict[Any, tuple[str, bool]] = {}  # each one's name, and if it is transposed
        for group in tied_groups(model):
            found = attached_grids.find(group) if stored else None
            if found:
                place, grid = found
                is_table = any(isinstance(it.link, chainer.links.EmbedID) for it in group)
                by_column = place.param.ndim == 2 and not is_table
                self.grids[_name(place.path)] = grid, Codes.of(grid, opset, by_column)
            for place in [found[0], *group] if found else group:
                self._add(place.path, place.param.array)
        for link, path in paths_of(model).items():
            for name in sorted(persistent_names(link)):
                if isinstance(getattr(link, name), ARRAYS):
                    self._add(join(path, name), getattr(link, name))
        order = {_name(path): i for i, (path, _) in enumerate(model.namedparams())}
        self.names = sorted(self.arrays.keys() & order, key=order.__getitem__)  # of the parameters
        plain = (array for name, array in self.arrays.items() if name not in self.grids)
        check_size(sum(a.nbytes for a in plain) + sum(it.nbytes for _, it in self.grids.values()))

    def _add(self, path: str, array: Any) -> None:
        name = _name(path)
        while name in self.arrays and not same_view(array, self.arrays[name]):
            name += "_"  # both /a_b and /a/b
        if view_key(array) not in self._views:
            self.arrays[name] = array
            self._views[view_key(array.T)] = name, True
            self._views[view_key(array)] = name, False

    def value(self, g: Builder, array: Any) -> tuple[str | None, Factors | None]:
        """Its name in the graph if it is the model's, and its factors if it is clustered."""
        if view_key(array) not in self._views:
            return None, None
        name, transposed = self._views[view_key(array)]
        shape, factors = self.arrays[name].shape, None
        if name in self.grids:
            grid, stored = self.grids[name]
            codes, turned = stored.build(g, name, shape)
            name = as_floats(g, codes, grid, shape)
            if shape == (len(grid.rows), len(grid.columns)):
                factors = Factors(codes, turned, grid.rows, grid.columns)
        elif name not in g.constants:
            (g.constants[name],) = on_host(self.arrays[name])
        if transposed:
            return g.transpose(name, reversed(range(len(shape)))), factors and factors.transposed()
        return name, factors


def _name(path: str) -> str:
    return "param" + path.replace("/", "_")
