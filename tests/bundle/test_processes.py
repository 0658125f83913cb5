"""The bundled Chainer's worker processes. Each test is a script, as a user would write it."""

import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="some of these need fork")
METHODS = ["fork", "forkserver", "spawn"]
HEAD = """
import multiprocessing, os, signal, time
import chainer, numpy as np, pytest
from chainer.iterators import MultiprocessIterator, MultithreadIterator
from chainer.training.extensions import snapshot_writers

def dtype_name(_):
    return repr(chainer.config.dtype)

def killed(i):
    return os.kill(os.getpid(), signal.SIGKILL) if i == 5 else i

def exits(i):
    return os._exit(0) if i == 5 else i

def raises(i):
    return 1 // (i - 5)

def batches(transform, **options):
    data = chainer.datasets.TransformDataset(range(8), transform)
    return MultiprocessIterator(data, 2, repeat=False, shuffle=False, n_processes=2, **options)

def save_dtype(path, target):
    with open(path, "w") as file:
        file.write(dtype_name(0))

def fail_to_save(path, target):
    os._exit(3)
"""


@pytest.fixture
def run(tmp_path):
    """The script must end in time, and say nothing. Without a method, it has no main guard."""

    def run(code, method=None):
        code = textwrap.dedent(code)
        if method:
            code = f"multiprocessing.set_start_method({method!r})\n{code}"
            code = f"if __name__ == '__main__':\n{textwrap.indent(code, '    ')}"
        (tmp_path / "script.py").write_text(HEAD + code)
        done = subprocess.run(
            [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120
        )
        assert (done.returncode, done.stderr) == (0, "")

    return run


@pytest.mark.parametrize(
    "before", ["", "multiprocessing.RLock()", "next(MultithreadIterator([1, 2], 1))"]
)
def test_workers_see_the_programs_state_even_after_the_default_context_was_used(run, before):
    run(f"""
        {before}
        scale = [1]
        it = batches(lambda i: i * scale[0])
        scale[0] = 255
        assert sum(it, []) == [255 * i for i in range(8)]
    """)


@pytest.mark.parametrize("method", METHODS)
def test_a_chosen_method_is_used_and_its_workers_get_the_configuration(run, method):
    code = f"""
        chainer.global_config.dtype = chainer.mixed16
        assert set(sum(batches(dtype_name, maxtasksperchild=3), [])) == {{"dtype('mixed16')"}}
        it = batches(dtype_name)
        next(it)
        kinds = {{type(child).__name__.lower() for child in multiprocessing.active_children()}}
        assert kinds == {{"{method}process"}}
    """
    run(code, method)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_that_dies_or_raises_gives_an_error(run, method):
    code = """
        for transform in (killed, exits, raises):
            with pytest.raises((RuntimeError, ZeroDivisionError), match="exit code|by zero"):
                with batches(transform) as it:
                    list(it)
    """
    run(code, method)


def test_an_idle_worker_that_is_killed_holds_nothing_up(run):
    run("""
        with pytest.raises(RuntimeError, match="exit code -9"), batches(int) as it:
            next(it), time.sleep(0.5)
            for child in multiprocessing.active_children():
                child.kill()
            list(it)
    """)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("writer", ["ProcessWriter", "ProcessQueueWriter"])
def test_snapshot_writers(run, writer, method):
    code = f"""
        chainer.global_config.dtype = np.dtype("d")
        writer = snapshot_writers.{writer}(save_dtype)
        writer("saved", ".", None)
        writer.finalize()
        assert open("saved").read() == "dtype('float64')"
        writer = snapshot_writers.{writer}(fail_to_save)
        with pytest.raises(RuntimeError, match="writes snapshots ended with exit code 3"):
            writer("lost", ".", None)
            writer.finalize()
    """
    run(code, method)
