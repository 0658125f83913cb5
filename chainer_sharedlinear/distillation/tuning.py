"""Adam on a model's parameters, or on the steps of those that are clustered."""

from collections.abc import Container
from typing import Any

import chainer
import numpy

from ..clustering import attached_grids
from ..clustering.grid import Grid, coarse
from ..model.outputs import on_host
from ..model.ties import Place, tied_groups, total_gradient, view_like

STEP_RATE = 0.5  # of the rate, for the logarithm of a step, which many weights use
STEP_BITS = 9
WARM_UP = 0.05  # the part of the steps over which the rate rises; it then falls to 0


class Tuner:
    """Tunes all but the frozen parameters, and those whose ids are ``held``."""

    def __init__(self, model: chainer.Link, held: Container[int]) -> None:
        groups = [
            group
            for group in tied_groups(model)
            if all(_is_trained(it.param) and id(it.param) not in held for it in group)
        ]
        if not groups:
            raise ValueError(
                "there is nothing to tune: every parameter of the small model is frozen, "
                "uninitialised, or feeds an output with no gradient, such as an argmax"
            )
        spreads = [_spread(group[0].param) for group in groups]
        typical = float(numpy.median([spread for spread in spreads if spread] or [1]))
        self.parts: list[_Weights | _Steps] = []
        for group, spread in zip(groups, spreads):
            found = attached_grids.find(group)
            self.parts.append(
                _Steps(group, *found) if found else _Weights(group, spread or typical)
            )

    def values(self) -> list[Any]:
        return [part.values() for part in self.parts]

    def restart(self, values: list[Any]) -> None:
        """Go back to ``values``, and forget Adam's history."""
        for part, value in zip(self.parts, values):
            part.restart(value)

    def step(self, by_id: dict[int, Any], rate: float, done: float) -> bool:
        """Returns whether the gradients were finite. If not, nothing changes."""
        every = ((part, total_gradient(part.group, by_id)) for part in self.parts)
        gradients = [(part, g) for part, g in every if g is not None]
        if not gradients:
            raise ValueError("no gradient reaches the small model; its outputs must be Variables")
        if not all(_is_finite(g) for _, g in gradients):
            return False
        for part, g in gradients:
            with chainer.using_device(part.place.param.device):
                part.step(g, rate * min(done / WARM_UP, 1 - done))
        return True


class _Adam:
    """Adam's state for one array, which it moves in place."""

    def __init__(self, array: Any) -> None:
        self.param, self.array = chainer.Parameter(), array
        self.param.to_device(chainer.backend.get_device_from_array(array))
        self.param.array = array
        self.param.update_rule = chainer.optimizers.Adam().create_update_rule()
        self.param.update_rule.use_fp32_update()

    def step(self, gradient: Any, rate: float) -> None:
        self.param.grad = gradient.astype(self.array.dtype, copy=False)
        self.param.update_rule.hyperparam.alpha = rate
        self.param.update()
        if self.param.array is not self.array:  # as after an update in float32
            self.array[...] = self.param.array


class _Weights:
    """One array, and the parameters that use it."""

    def __init__(self, group: list[Place], spread: float) -> None:
        self.group, self.place, self.spread = group, group[0], spread

    def values(self) -> Any:
        with chainer.using_device(self.place.param.device):
            return self.place.param.array.copy()

    def restart(self, values: Any) -> None:
        with chainer.using_device(self.place.param.device):
            self.place.param.array[...] = values
        self.adam = _Adam(self.place.param.array)

    def step(self, gradient: Any, rate: float) -> None:
        self.adam.step(gradient, rate * self.spread)


class _Steps:
    """A clustered array. Its codes stay, and the logarithms of its steps move, on the host."""

    def __init__(self, group: list[Place], place: Place, grid: Grid) -> None:
        self.group, self.place, self.grid = group, place, grid
        self.codes = place.param.device.send(grid.codes())

    def values(self) -> Grid:
        return self.grid

    def restart(self, grid: Grid) -> None:
        self.start, self.adam = grid.steps, _Adam(numpy.zeros_like(grid.steps))
        self.grid = grid
        attached_grids.assign(self.place, grid)

    def step(self, gradient: Any, rate: float) -> None:
        array = self.place.param.array
        if array is not self.group[0].param.array:
            host = self.group[0].param.array
            laid_out = self.place.param.xp.empty_like(host)
            laid_out[...] = gradient
            gradient = view_like(array, host, laid_out)
        terms = (gradient.astype(self.codes.dtype, copy=False) * array).reshape(self.codes.shape)
        self.adam.step(numpy.concatenate(on_host((terms.sum(1), terms.sum(0)))), rate * STEP_RATE)
        steps, height = coarse(self.start * numpy.exp(self.adam.array), STEP_BITS), len(self.codes)
        self._show(self.grid._replace(rows=steps[:height], columns=steps[height:]))

    def _show(self, grid: Grid) -> None:
        self.grid, param = grid, self.place.param
        with chainer.using_device(param.device):
            rows, columns = param.device.send((grid.rows, grid.columns))
            param.array[...] = (self.codes * rows[:, None] * columns).reshape(param.shape)


def _is_trained(param: chainer.Parameter) -> bool:
    return param.requires_grad and (param.update_rule is None or param.update_rule.enabled)


def _is_finite(array: Any) -> bool:
    device = chainer.backend.get_device_from_array(array)
    with chainer.using_device(device):
        return bool(device.xp.isfinite(array).all())


def _spread(param: chainer.Parameter) -> float:
    """A new bias has none."""
    return float(on_host(param)[0].std(dtype=numpy.float64)) if param.size else 0
