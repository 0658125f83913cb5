"""Run by test_chainermn.py under mpiexec: each rank trains on its half of every batch."""

import sys

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from reference import make_link


def train(seed, half=slice(None), wrap=lambda optimizer: optimizer, extra_steps=0):
    np.random.seed(seed)
    layers = [make_link(kind, 12, 12) for kind in ("tile", "repeat", "array")]
    model = L.Classifier(chainer.Sequential(layers[0], F.tanh, layers[1], F.tanh, layers[2]))
    optimizer = wrap(chainer.optimizers.MomentumSGD(0.1))
    optimizer.setup(model)
    rng = np.random.default_rng(0)
    batches = [(rng.random((8, 12), "f"), rng.integers(12, size=8)) for _ in range(5)]
    for x, t in batches[:extra_steps] + batches:
        optimizer.update(model, x[half], t[half])
    return model


if __name__ == "__main__":
    import chainermn

    comm = chainermn.create_communicator("naive")
    assert comm.size == 2
    trained = train(
        seed=comm.rank,
        half=slice(comm.rank, None, 2),
        wrap=lambda optimizer: chainermn.create_multi_node_optimizer(optimizer, comm),
        extra_steps=1,  # ChainerMN's first update only copies rank 0's weights to the others
    )
    chainer.serializers.save_npz(f"{sys.argv[1]}/rank{comm.rank}.npz", trained)
