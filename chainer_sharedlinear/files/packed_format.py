"""The format of ``save_shared``: Chainer's keys, each with a suffix that says how it is stored.

docs/files.md describes it. Files are forever: add to it, but never change what a key means.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy

from ..clustering.grid import Grid, matrix_shape
from .codebook import Codebook

VERSION_KEY, VERSIONS = ":packed", (1, 2)
# Under each parameter's plain key, so that load_npz fails at once and its error shows the remedy.
MARKER = numpy.zeros((), [("open this file with load_shared", "S1")])
GRID_PARTS = {"like", "steps", "codes"}
CODEBOOK_PARTS = {"shape", *Codebook._fields}

type Parts = dict[str, numpy.ndarray]
type CheckShape = Callable[[str, tuple], None]


class Tie(NamedTuple):
    key: str  # of the parameter that holds the values
    transposed: bool


class Contents(NamedTuple):
    """A model's arrays by Chainer's keys, and what is known about some of them."""

    arrays: dict[str, numpy.ndarray]
    grids: dict[str, Grid]
    ties: dict[str, Tie]


def pack(contents: Contents, parameters: list[str]) -> dict[str, numpy.ndarray]:
    entries = {VERSION_KEY: numpy.array(VERSIONS[-1]), **dict.fromkeys(parameters, MARKER)}
    for key, array in contents.arrays.items():
        if key in contents.ties:
            tie = contents.ties[key]
            parts: Parts = {"transposed" if tie.transposed else "tied": numpy.array(tie.key)}
        elif key in contents.grids:
            grid, like = contents.grids[key], numpy.empty((0, *array.shape), array.dtype)
            parts = {
                "like": like,
                "steps": grid.steps,
                "codes": numpy.frombuffer(grid.stream, "u1"),
            }
        elif not array.dtype.hasobject:
            parts = {"exact": array}
        elif array.shape == () and array.item() is None:
            parts = {"none": numpy.zeros(0)}
        else:
            raise ValueError(f"/{key} holds Python objects, and the file may hold no pickles")
        entries.update({f"{key}:{name}": part for name, part in parts.items()})
    return entries


def unpack(entries: Mapping[str, numpy.ndarray], prefix: str, check_shape: CheckShape) -> Contents:
    """The keys below ``prefix``. ``check_shape`` may refuse an array before it is decoded."""
    stored: dict[str, Parts] = {}
    for name, entry in entries.items():
        if name != VERSION_KEY and entry.dtype != MARKER.dtype:
            key, _, part = name.rpartition(":")
            stored.setdefault(key, {})[part] = entry
    wanted = [key for key in stored if key.startswith(prefix)]
    contents = Contents({}, {}, {key: tie for key in wanted for tie in _ties(stored[key])})
    for key, tie in contents.ties.items():
        if tie.key not in stored or _ties(stored[tie.key]):
            raise ValueError(f"the file is damaged at /{key}: it is tied to {tie.key!r}")
    for key in dict.fromkeys(contents.ties[it].key if it in contents.ties else it for it in wanted):
        _unpack_one(key, stored[key], contents, check_shape)
    for key, tie in contents.ties.items():
        array = contents.arrays[tie.key]
        contents.arrays[key] = array.T if tie.transposed else array
    return contents


def _ties(parts: Parts) -> list[Tie]:
    if set(parts) not in ({"tied"}, {"transposed"}):
        return []
    return [Tie(str(source), name == "transposed") for name, source in parts.items()]


def _unpack_one(key: str, parts: Parts, contents: Contents, check_shape: CheckShape) -> None:
    if set(parts) in ({"exact"}, {"none"}):
        contents.arrays[key] = parts.get("exact", numpy.array(None))
        return
    coded: Grid | Codebook
    with _damage_at(key):
        if set(parts) == GRID_PARTS:
            shape, coded = parts["like"].shape[1:], _grid(**parts)
            contents.grids[key] = coded
        elif set(parts) == CODEBOOK_PARTS:
            shape, coded = _codebook(**parts)
        else:
            raise ValueError(f"it has the parts {sorted(parts)}")
    check_shape(key, shape)
    with _damage_at(key):
        contents.arrays[key] = coded.decode().reshape(shape)


def _grid(like: numpy.ndarray, steps: numpy.ndarray, codes: numpy.ndarray) -> Grid:
    rows, columns = matrix_shape(like.shape[1:])
    dtype = like.dtype.newbyteorder("=")
    if not (
        like.dtype.kind == steps.dtype.kind == "f"
        and steps.itemsize == max(like.itemsize, 4)
        and steps.shape == (rows + columns,)
        and columns
        and codes.dtype == numpy.uint8
    ):
        raise ValueError(
            f"its parts do not fit together: shape {like.shape[1:]} of {like.dtype}, "
            f"steps {steps.shape} of {steps.dtype}, and codes of {codes.dtype}"
        )
    steps = steps.astype(steps.dtype.newbyteorder("="))
    return Grid(codes.tobytes(), steps[:rows], steps[rows:], dtype)


def _codebook(shape: numpy.ndarray, **parts: numpy.ndarray) -> tuple[tuple, Codebook]:
    codebook = Codebook(**parts)
    codebook.check()
    is_shape = shape.dtype.kind == "i" and shape.ndim == 1
    if not is_shape or math.prod(shape.tolist()) != math.prod(codebook.shape):
        raise ValueError(f"its shape is {shape}, but its codebook's is {codebook.shape}")
    return tuple(shape.tolist()), codebook


@contextlib.contextmanager
def _damage_at(key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"the file is damaged at /{key}: {error}") from None
