"""Two CPU ranks on one machine. Needs `pip install mpi4py mpich`, as .ci/run does."""

import os
import subprocess
import sys
from pathlib import Path

import chainer
import numpy as np
import pytest
import two_ranks
from reference import assert_close
from test_docs import ROOT, snippets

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
