"""Installs the last commit in fresh environments, as users would, and checks each result."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHONS = "python3.14", "python3.15"
TRAIN = """
import chainer
import numpy as np
from chainer_sharedlinear import SharedLinear

x = np.random.default_rng(0).normal(size=(64, 12)).astype("f")
t = x[:, :4] + x[:, 4:8] + x[:, 8:]
link = SharedLinear(12, 4, n_shares=3)
optimizer = chainer.optimizers.SGD(0.3).setup(link)
for _ in range(200):
    optimizer.update(lambda: chainer.functions.mean_squared_error(link(x), t))
assert np.allclose(link.W.array, np.eye(4), atol=1e-3), link.W
"""


class Environment:
    """A fresh virtual environment. Its commands run outside the checkout."""

    def __init__(self, python: str, folder: Path) -> None:
        self.folder, self.variables = folder, dict(os.environ)
        subprocess.run([python, "-m", "venv", folder], check=True)

    def run(self, program: str, *args: object, quiet: bool = False) -> str:
        """Return the output. Exit if the program fails, or warns when it should be ``quiet``."""
        command = [str(self.folder / "bin" / program), *map(str, args)]
        done = subprocess.run(
            command, cwd=self.folder, env=self.variables, capture_output=True, text=True
        )
        if done.returncode or (quiet and done.stderr):
            sys.exit(f"failed: {' '.join(command)}\n{done.stdout}\n{done.stderr}")
        return done.stdout

    def install(self, *args: object) -> None:
        self.run("python", "-m", "pip", "install", *args)

    def train(self, then: str = "") -> None:
        self.run("python", "-W", "always", "-c", TRAIN + then, quiet=True)

    def test(self, tests: Path) -> None:
        print("   ", self.run("pytest", "-q", tests).splitlines()[-1])


@contextlib.contextmanager
def fresh(python: str, title: str) -> Iterator[Environment]:
    print(title, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        yield Environment(python, Path(folder))


def check_routes(python: str, source: Path) -> None:
    routes: dict[str, list] = {
        "folder": [source],
        "editable": ["-e", source],
        "wheel": list(source.glob("dist/*.whl")),
        "sdist": list(source.glob("dist/*.tar.gz")),
        "git": [f"git+{source.as_uri()}"],
    }
    for route, args in routes.items():
        with fresh(python, f"{python}, pip: {route}") as env:
            env.install(*args)
            env.train()
            if route == "wheel":
                check_a_dependent_package(env)
    with fresh(python, f"{python}, uv: git") as env:
        env.install("uv")
        env.run("uv", "pip", "install", "--python", env.folder, f"git+{source.as_uri()}")
        env.train()


def check_a_dependent_package(env: Environment) -> None:
    project = env.folder / "dependent"
    project.mkdir()
    (project / "pyproject.toml").write_text(
        '[project]\nname = "dependent"\nversion = "1"\ndependencies = ["chainer==7.8.1"]\n'
    )
    env.install(project)
    env.run("python", "-m", "pip", "check")
    env.train()


def check_cupy(python: str, source: Path, wheel: Path) -> None:
    with fresh(python, "The cuda13 extra with no driver, and the kernels under NVRTC") as env:
        env.install(f"{wheel}[cuda13]", "pytest")
        env.train("assert chainer.backends.cuda.available")
        env.variables["REQUIRE_CUPY"] = "1"
        env.test(source / "tests/compute/test_kernels.py")


def check_offline_build(python: str, source: Path) -> None:
    """By the commands in docs/install.md, as they stand there."""
    manual = (source / "docs/install.md").read_text(encoding="utf-8")
    fetch, build = re.findall(r"```sh\n(.*?)```", manual.split("## Offline")[1], re.DOTALL)[:2]
    with fresh(python, "An offline build") as env:
        clone = shutil.copytree(source, env.folder / "clone")
        env.variables["PATH"] = f"{env.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        env.variables["PIP_QUIET"] = "1"
        subprocess.run(["sh", "-ec", fetch], cwd=clone, env=env.variables, check=True)
        subprocess.run(["sh", "-ec", build], cwd=clone, env=env.variables, check=True)
        env.train()


def check_a_stale_patch_fails(builder: Environment, source: Path) -> None:
    print("A patch that does not apply", flush=True)
    clone = shutil.copytree(source, builder.folder / "stale")
    (clone / "patches/99-stale.patch").write_text(
        "--- a/setup.py\n+++ b/setup.py\n@@ -1 +1 @@\n-a\n+b\n"
    )
    command = [str(builder.folder / "bin/python"), "-m", "build", "--wheel", str(clone)]
    done = subprocess.run(command, capture_output=True, text=True)
    if not done.returncode or "99-stale.patch does not apply" not in done.stdout + done.stderr:
        sys.exit(f"the build did not fail on it:\n{done.stdout}\n{done.stderr}")


def main() -> None:
    with fresh(sys.executable, "Building the sdist, and the wheel from it") as builder:
        source = builder.folder / "source"
        subprocess.run(["git", "clone", "--quiet", ROOT, source], check=True)
        builder.install("build")
        builder.run("python", "-m", "build", source)
        (wheel,) = source.glob("dist/*.whl")
        with fresh(PYTHONS[0], "The tests, on the wheel") as env:
            env.install(f"{wheel}[test]")
            env.test(source / "tests")
        for python in PYTHONS:
            check_routes(python, source)
        check_offline_build(PYTHONS[-1], source)
        check_a_stale_patch_fails(builder, source)
        check_cupy(PYTHONS[-1], source, wheel)
    print("Every install works.")


if __name__ == "__main__":
    main()
