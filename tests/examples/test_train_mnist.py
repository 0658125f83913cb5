"""examples/train_mnist.py, run as a user runs it."""

import json
import re
import signal
import subprocess
import sys
import time

import chainer
import mnist_data
import numpy as np
import pytest
import shrink_mnist
import train_mnist

from chainer_sharedlinear import load_shared

COMMAND = [sys.executable, train_mnist.__file__, "--unit", "50"]


def run(folder, *args):
    return subprocess.run([*COMMAND, *args], cwd=folder, capture_output=True, text=True)


def train(folder, *args):
    result = run(folder, *args)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_trains_compares_and_saves(tmp_path, device):
    output = train(tmp_path, "-u", "200", "-e", "3", "--seed", "0", "--compare", "-d", device.name)
    assert "sample of MNIST" in output and "SharedLinear(in_size=200, out_size=180" in output
    assert "\033" not in output and "validation/main/accuracy" in output
    assert "Parameters: 162,410 (dense MLP: 194,810)" in output
    assert re.search(r"shared +162,410 +\d\d\.\d\d%.*\ndense +194,810 ", output)
    out = tmp_path / "result"
    written = {"log", "loss.png", "accuracy.png", "compare.png", "model.npz", "snapshot_iter_240"}
    assert {path.name for path in out.iterdir()} == written | {"dense"}

    model = train_mnist.MLP(200, 10)
    chainer.serializers.load_npz(out / "model.npz", model)
    x, t = mnist_data.load(mnist_data.SAMPLE)[1]
    accuracy = np.mean(model(x).array.argmax(1) == t)
    logged = json.loads((out / "log").read_text())[-1]["validation/main/accuracy"]
    assert accuracy > 0.85 and accuracy == pytest.approx(logged, abs=1e-3)


def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path):
    options = ["--seed", "1", "-b", "300"]  # epochs end inside a batch
    train(tmp_path, *options, "-e", "4", "-o", "unbroken")
    train(tmp_path, *options, "-e", "1")
    snapshot = "result/snapshot_iter_27"
    train(tmp_path, *options, "-e", "4", "-r", snapshot)
    with np.load(tmp_path / "unbroken/model.npz") as a, np.load(tmp_path / "result/model.npz") as b:
        np.testing.assert_equal(dict(a), dict(b))
    assert len(json.loads((tmp_path / "result/log").read_text())) == 4
    assert_one_line(run(tmp_path, "-e", "1", "-r", snapshot), "from epoch 1; pass a later --epoch")
    assert_one_line(run(tmp_path, "--n-shares", "5", "-r", snapshot), "n_shares 10, but .* 5")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_signal_during_a_snapshot_leaves_only_whole_ones(tmp_path, name):
    command = [*COMMAND, "-u", "1000", "-f", "1"]
    process = subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    while not list(tmp_path.glob("result/*snapshot_iter_160*")):  # the second is being written
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(getattr(signal, name))
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    snapshots = list(tmp_path.glob("result/snapshot_*"))
    assert snapshots
    for path in snapshots:
        with np.load(path) as snapshot:
            assert path.name == f"snapshot_iter_{snapshot['updater/iteration']}"


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("folder", ["result", "result/dense"])
def test_ctrl_c_loses_no_work(tmp_path, folder):
    options = ["--seed", "1", "-e", "4"] + ["--compare"] * folder.endswith("dense")
    process = subprocess.Popen(
        [*COMMAND, *options], cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    while not (tmp_path / folder / "log").exists():
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(signal.SIGINT)
    advice = process.communicate()[1].decode()
    snapshot = re.fullmatch(f"Interrupted.* --resume ({folder}/snapshot_iter_\\d+)\n", advice)[1]
    train(tmp_path, *options, "--resume", snapshot)
    train(tmp_path, *options, "-o", "unbroken/result")
    paths = (tmp_path / root / folder / "model.npz" for root in (".", "unbroken"))
    with np.load(next(paths)) as resumed, np.load(next(paths)) as unbroken:
        np.testing.assert_equal(dict(resumed), dict(unbroken))


def test_a_finished_run_leaves_a_snapshot_and_a_damaged_one_gets_one_line(tmp_path):
    train(tmp_path, "-e", "2", "-f", "3")
    (snapshot,) = tmp_path.glob("result/snapshot_*")
    assert snapshot.name == "snapshot_iter_160"
    data = snapshot.read_bytes()
    snapshot.write_bytes(data[: len(data) // 2] + bytes(500) + data[len(data) // 2 + 500 :])
    assert_one_line(run(tmp_path, "-e", "3", "-r", str(snapshot)), "damaged")


def test_shrinking_from_a_dense_model_to_a_small_file_and_back(tmp_path):
    command = [sys.executable, shrink_mnist.__file__, "--unit", "100", "--ratio", "5"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    small = load_shared(tmp_path / "result/small.npz", train_mnist.MLP(100))
    assert 5 * small.count_params() <= train_mnist.MLP(100).count_params()
    assert (tmp_path / "result/small.npz").stat().st_size < 1.5 * small.count_params()
    x, t = mnist_data.load(mnist_data.SAMPLE)[1]
    accuracy = np.mean(small(x).array.argmax(1) == t)
    assert accuracy > 0.88 and re.search(f"reloaded +{accuracy:.2%}", done.stdout)


def assert_one_line(result, message):
    assert result.returncode == 1
    assert re.fullmatch(f"error: .*{message}.*\n", result.stderr), result.stderr


@pytest.mark.parametrize(
    "args, message",
    [
        (["--unit", "7"], "--n-shares can be at most --unit.* 7, not 10"),
        (["--gpu", "99"], "device 99 is not available"),
        (["--data", "no such"], "no such is not a folder"),
        (["--data", "."], "has no train-images-idx3-ubyte"),
        pytest.param(  # read-only even for root
            ["--out", "/proc"],
            "cannot write to /proc",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc"),
        ),
        (["--resume", "nothing"], "nothing is missing"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, args, message):
    assert_one_line(run(tmp_path, *args), message)
