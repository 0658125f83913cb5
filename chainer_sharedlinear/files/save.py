"""Writes a model to a small file, with no loss."""

import io
from typing import Any

import chainer
import numpy

from ..checks import check_link, warn
from ..clustering import attached_grids
from ..model.outputs import on_host
from ..model.ties import Place, same_view, tied_groups
from .atomic import File, replacing
from .packed_format import Contents, Tie, pack


def save_shared(file: File, model: chainer.Link) -> None:
    """Save ``model`` for :func:`load_shared`, with its clustered weights as their codes.

    A parameter that has changed since :func:`cluster_weights` is saved in full, with a warning.
    If the write fails, an older file of that name stays whole.

    Args:
        file: A name, which is used as given, or an open binary file.
        model: Any model.
    """
    check_link("model", model)
    changed = _write(file, model)
    if changed:
        paths = [place.path for place in changed]
        listed = ", ".join(paths if len(paths) <= 3 else [*paths[:3], "..."])
        warn(
            f"{sum(place.param.size for place in changed):,} weights have changed since they were "
            f"clustered ({listed}), so the file holds them in full; call cluster_weights again"
        )


def file_bytes(model: chainer.Link) -> int:
    """The size of the file that :func:`save_shared` would write."""
    file = io.BytesIO()
    _write(file, model)
    return file.getbuffer().nbytes


def _write(file: File, model: chainer.Link) -> list[Place]:
    """Returns the parameters that are no longer clustered."""
    contents, changed = Contents(chainer.serializers.npz.serialize(model), {}, {}), []
    for group in tied_groups(model, every_path=True):
        saved = [place for place in group if _is_saved(place, contents)]
        if not saved:
            continue
        holder, grid = attached_grids.find(saved) or (saved[0], None)
        if grid is not None:
            contents.grids[holder.path[1:]] = grid
        elif any(map(attached_grids.was_clustered, saved)):
            changed.append(holder)
        _note_ties(saved, holder, contents)
    entries: dict[str, Any] = pack(contents, [path[1:] for path, _ in model.namedparams()])
    with replacing(file) as opened:
        numpy.savez_compressed(opened, **entries)
    return changed


def _is_saved(place: Place, contents: Contents) -> bool:
    """A link with a ``serialize`` of its own may leave a parameter out, or write other values."""
    saved = contents.arrays.get(place.path[1:])
    (array,) = on_host(place.param)
    return saved is array or (
        saved is not None and saved.dtype == array.dtype and numpy.array_equal(saved, array)
    )


def _note_ties(group: list[Place], holder: Place, contents: Contents) -> None:
    for place in group:
        for transposed, view in enumerate((holder.param.array, holder.param.array.T)):
            if place is not holder and same_view(place.param.array, view):
                contents.ties.setdefault(place.path[1:], Tie(holder.path[1:], bool(transposed)))
