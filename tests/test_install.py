""".ci/install on machines that this one is not. Their pip is a stand-in that writes down what it is asked for."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

INSTALL = Path(__file__).parents[1] / ".ci" / "install"
PIP = """
import importlib.util, pathlib, sys
here = pathlib.Path(__file__).parent
if sys.argv[1] == "show":
    sys.exit(not importlib.util.find_spec("torch"))
if sys.argv[1] == "install":
    print("pip", *(word for word in sys.argv[2:] if not word.startswith(("--quiet", "--disable"))))
    if sys.argv[-1].startswith("torch"):
        (here / "fetched").rename(here / "torch")
"""


def write_torch(folder):
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text("class cuda:\n    is_available = lambda: True\nprint('a banner')")
    (folder / "version.py").write_text("hip, cuda = None, '12.8'")


def install(tmp_path, base, driver, machine):
    (stand_ins := tmp_path / "stand-ins").mkdir()
    (stand_ins / "pip.py").write_text(PIP)
    write_torch(stand_ins / "fetched")
    for name, answer in (("nvidia-smi", f"| CUDA Version: {driver} |"), ("uname", machine)):
        (stand_ins / name).write_text(f"#!/bin/sh\necho '{answer}'")
        (stand_ins / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{stand_ins}:{os.environ['PATH']}", "PYTHONPATH": str(stand_ins)}
    command = [INSTALL, base, tmp_path / "venv", "models"]
    run = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [line for line in run.stdout.splitlines() if line.startswith("pip ")]


@pytest.fixture
def container(tmp_path):
    venv.create(tmp_path / "container")
    return tmp_path / "container"


def test_the_torch_in_a_containers_own_venv_is_kept(tmp_path, container):
    write_torch(container / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages" / "torch")
    (only,) = install(tmp_path, container / "bin" / "python", "12.8", "x86_64")
    assert only.endswith("[models,nvidia] cuda-bindings==12.*")


@pytest.mark.parametrize(
    ("driver", "machine", "asked"),
    [
        ("12.8", "aarch64", "--index-url https://download.pytorch.org/whl/cu128 torch"),
        ("12.4", "x86_64", "torch<2.11"),
        ("13.0", "aarch64", "torch"),
    ],
)
def test_a_gpu_gets_a_torch_that_can_use_it(tmp_path, container, driver, machine, asked):
    assert install(tmp_path, container / "bin" / "python", driver, machine)[0] == f"pip {asked}"
