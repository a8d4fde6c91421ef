"""The script that compute-sanitizer runs leaves no family out."""

import pytest

from bimetal.backends.jit.module import Function
from bimetal.backends.targets import find_target
from bimetal.ops.core.op import all_kernels
from bimetal.ops.gemm.kernels import gemm_builds
from bimetal.tiles.selection import default_loop
from tests.kernel_families import covering_builds, features, launch_all


def test_a_few_builds_cover_every_listed_structure_on_hopper():
    hopper = find_target("sm_90a")
    chosen = covering_builds(hopper)
    assert set().union(*map(features, chosen)) == set().union(*map(features, gemm_builds(hopper)))
    assert len(chosen) <= 28


@pytest.mark.needs("gpu")
def test_it_launches_every_kind_of_kernel(backend, monkeypatch):
    prepared, prepare, target = set(), Function.prepare, backend.gpu.target
    monkeypatch.setattr(Function, "prepare", lambda self, *rest: prepared.add(self.name) or prepare(self, *rest))
    print(*launch_all(backend.gpu, default_loop(target)), sep="\n")
    assert prepared == {kernel.name for kernel in all_kernels(target)}
