"""Makes a user's code draw the same random numbers each time, and leaves its generators alone."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import chainer
import numpy
from chainer.backends import cuda

from ..internals import bit_generator
from .reach import is_a, reachable

GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)


class Noise:
    """The global generators of Python, NumPy and the GPUs in ``devices``, and any in ``roots``.

    The search for those does not enter the objects in ``besides``.
    """

    def __init__(
        self, roots: list[Any], devices: Iterable[Any] = (), besides: Iterable = ()
    ) -> None:
        held = list(reachable(roots, seen=set(map(id, besides))))
        self.on_host = [random, numpy.random, *(item for item in held if is_a(item, GENERATORS))]
        self.gpus = list({it.name: it for it in devices if it.xp is not numpy}.values())
        kinds = (cuda.cupy.random.RandomState, cuda.cupy.random.Generator) if self.gpus else ()
        self.on_gpu = [item for item in held if is_a(item, kinds)]
        self._stand_ins: dict[int, Any] = {}

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Afterwards, every generator goes on as if it had not been used."""
        seeds = ((seed + 1_000_003 * number) % 2**32 for number in range(2**32))
        with contextlib.ExitStack() as stack:
            for generator in self.on_host:
                _seed(generator, next(seeds), stack)
            for device in self.gpus:
                with chainer.using_device(device):
                    self._seed_on_gpu(device.xp.random.get_random_state(), next(seeds), stack)
            for generator in self.on_gpu:
                self._seed_on_gpu(generator, next(seeds), stack)
            yield

    def _seed_on_gpu(self, generator: Any, seed: int, stack: contextlib.ExitStack) -> None:
        """CuPy cannot save a generator's state, so for a while it has that of a stand-in."""
        if isinstance(generator, cuda.cupy.random.Generator):
            stack.callback(setattr, generator, "bit_generator", generator.bit_generator)
            generator.bit_generator = type(generator.bit_generator)(seed)
            return
        if id(generator) not in self._stand_ins:
            self._stand_ins[id(generator)] = cuda.cupy.random.RandomState(seed)
        stack.callback(setattr, generator, "__dict__", vars(generator))
        generator.__dict__ = vars(self._stand_ins[id(generator)])
        generator.seed(seed)


def _seed(generator: Any, seed: int, stack: contextlib.ExitStack) -> None:
    if isinstance(generator, numpy.random.Generator):
        bits: Any = generator.bit_generator
        stack.callback(setattr, bits, "state", bits.state)
        bits.state = type(bits)(seed).state
    elif isinstance(generator, numpy.random.RandomState):  # whose seed() serves only MT19937
        stack.callback(generator.set_state, generator.get_state(legacy=False))
        generator.set_state(type(bit_generator(generator))(seed).state)
    elif generator is numpy.random:
        stack.callback(generator.set_state, generator.get_state(legacy=False))
        generator.seed(seed)
    elif not isinstance(generator, random.SystemRandom):
        stack.callback(generator.setstate, generator.getstate())
        generator.seed(seed)
