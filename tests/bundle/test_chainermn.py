"""Two CPU ranks on one machine. Needs `pip install mpi4py mpich`, as .ci/run does."""

import os
import subprocess
import sys
from pathlib import Path

import chainer
import numpy as np
import pytest
import two_ranks
from helpers import ROOT, snippets
from reference import assert_close

MPIEXEC = Path(sys.executable).with_name("mpiexec")
pytestmark = pytest.mark.skipif(
    not MPIEXEC.exists() and not os.environ.get("REQUIRE_MPI"),
    reason="needs pip install mpi4py mpich",
)


def mpiexec(*args):
    command = [MPIEXEC, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2", sys.executable]
    subprocess.run([*command, *args], check=True, timeout=120, stdin=subprocess.DEVNULL)


def test_two_ranks_match_one_process_with_the_doubled_batch(tmp_path):
    mpiexec(two_ranks.__file__, tmp_path)
    expected = chainer.serializers.npz.serialize(two_ranks.train(seed=0))
    for rank in range(2):
        with np.load(tmp_path / f"rank{rank}.npz") as saved:
            for key, value in expected.items():
                assert_close(saved[key], value, "float32")


def test_the_documented_snippet_keeps_ranks_in_step():
    (code,) = [code for code in snippets(ROOT / "docs/other-tools.md") if "chainermn" in code]
    check = "a, b = comm.allgather(model.predictor.W.array); assert (a == b).all()"
    mpiexec("-c", f"{code}\n{check}")


LOADS_ALONE = """
import chainer, chainermn, numpy as np
from chainer_sharedlinear import SharedLinear
comm = chainermn.create_communicator("naive")
source = SharedLinear(12, 5, n_shares=3, pattern=np.random.default_rng(0).permutation(12) // 3)
link, x = SharedLinear(5, n_shares=3), np.arange(24, dtype="f").reshape(2, 12)
if comm.rank == 0:
    link.copyparams(source)
"""


def test_the_pattern_is_broadcast_with_the_weights():
    then = """
optimizer = chainermn.create_multi_node_optimizer(chainer.optimizers.SGD(), comm).setup(link)
optimizer.update(lambda: chainer.functions.sum(link(x)))
assert (link.pattern == source.pattern).all()
assert np.array_equal(link(x).array, comm.allgather(source(x).array)[0])
"""
    mpiexec("-c", LOADS_ALONE + then)


def test_every_rank_raises_if_one_has_no_weights_to_overwrite():
    then = """
import pytest
with pytest.raises(ValueError, match="ranks hold different models"):
    comm.bcast_data(link)
"""
    mpiexec("-c", LOADS_ALONE + then)


def test_every_rank_gets_the_first_ones_batches():
    code = """
import chainer, chainermn, numpy as np
comm = chainermn.create_communicator("naive")
serial = chainer.iterators.SerialIterator(np.arange(6, dtype="f") + comm.rank, 3, shuffle=False)
shared = chainermn.iterators.create_multi_node_iterator(serial, comm)
assert (shared.next(), shared.epoch_detail) == ([0, 1, 2], 0.5)
"""
    mpiexec("-m", "mpi4py", "-c", code)


def test_a_copy_of_batch_normalization_shares_only_the_communicator():
    code = """
import chainermn
comm = chainermn.create_communicator("naive")
link = chainermn.links.MultiNodeBatchNormalization(3, comm)
twin = link.copy("copy")
twin.gamma.array += 1
assert twin.comm is link.comm is comm and (twin.gamma.array - link.gamma.array == 1).all()
"""
    mpiexec("-m", "mpi4py", "-c", code)
