"""How a link remembers the grids of its clustered parameters, until they are saved or exported."""

import chainer

from ..model.outputs import on_host
from ..model.ties import Place, tied_groups
from .grid import Grid, same_bits

ATTRIBUTE = "_grids"  # on the link, since a copied Parameter loses its attributes


def assign(place: Place, grid: Grid) -> None:
    """Give the parameter the grid's values, in its own memory."""
    array = place.param.array
    with chainer.using_device(place.param.device):
        array[...] = place.param.device.send(grid.decode().reshape(array.shape))
    attach(place, grid)


def attach(place: Place, grid: Grid) -> None:
    setattr(place.link, ATTRIBUTE, {**_attached(place), place.name: grid})


def detach(place: Place) -> None:
    if was_clustered(place):
        others = {name: grid for name, grid in _attached(place).items() if name != place.name}
        setattr(place.link, ATTRIBUTE, others)


def was_clustered(place: Place) -> bool:
    return place.name in _attached(place)


def find(group: list[Place]) -> tuple[Place, Grid] | None:
    """Among tied parameters, one whose values still are its grid's, to the last bit."""
    for place in group:
        grid = _attached(place).get(place.name)
        fits = grid is not None and grid.size == place.param.size == group[0].param.size
        if grid is not None and fits and same_bits(grid.decode(), on_host(place.param)[0]):
            return place, grid
    return None


def find_all(model: chainer.Link) -> dict[Place, Grid]:
    return dict(filter(None, map(find, tied_groups(model))))


def _attached(place: Place) -> dict[str, Grid]:
    return getattr(place.link, ATTRIBUTE, {})
