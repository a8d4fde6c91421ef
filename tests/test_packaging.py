"""An installed copy works away from the checkout, where the package's links have become folders."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]

PROGRAM = """
import sys
import bimetal
from bimetal.backends.targets import find_target
from bimetal.cli import main
from bimetal.tiles.config import Shape, Variant
from bimetal.tiles.selection import select_tile

sys.modules["transformers"] = None  # so that the demo downloads nothing
assert main(["demo"]) == 0
for target in map(find_target, ("sm_90a", "gfx942")):
    assert select_tile(Shape(1, 64, 64), Variant.of_mode("int8"), target).build.kernel.compile(target)[1:4] == b"ELF"
strays = [name for name, module in sys.modules.items()
          if name.partition(".")[0] == "bimetal" and not module.__file__.startswith(sys.argv[1])]
assert not strays, strays
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def project_files():
    names = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines()
    return [name for name in names if os.path.lexists(ROOT / name)]


@pytest.fixture
def checkout(tmp_path):
    """A copy of the working tree, since a build writes into the tree that it builds."""
    for name in project_files():
        (copy := tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy, follow_symlinks=False)
    return tmp_path / "checkout"


def assert_installs_and_runs(source, tmp_path):
    site = tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, source)
    shutil.rmtree(tmp_path / "checkout")
    # With an empty cache, the kernels are compiled from the installed source.
    environment = os.environ | {"PYTHONPATH": str(site), "BIMETAL_CACHE_DIR": str(tmp_path / "cache")}
    assert "generated data" in run(sys.executable, "-c", PROGRAM, site, cwd=tmp_path, env=environment)
    assert run(site / "bin" / "bimetal", "--version", cwd=tmp_path, env=environment).startswith("bimetal ")


def test_a_wheel_built_from_the_sdist(checkout, tmp_path):
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('..')", cwd=checkout)
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, *tmp_path.glob("*.tar.gz"))
    (wheel,) = tmp_path.glob("bimetal-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        contents = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [name for name in project_files() if not (ROOT / name).is_symlink()]
    linked = {f"bimetal/{name}" for name in files if name.startswith(("backends/", "configs/", "cuda/", "hip/"))}
    assert contents == linked | {name for name in files if name.startswith("bimetal/")}
    assert_installs_and_runs(wheel, tmp_path)


def test_an_install_from_a_git_url(checkout, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
        run(*git, *arguments, cwd=checkout)
    assert_installs_and_runs(f"git+{checkout.as_uri()}", tmp_path)
