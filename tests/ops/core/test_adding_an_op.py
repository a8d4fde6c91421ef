"""docs/architecture.md's worked example, added to a copy of the package."""

import os
import shutil
import subprocess
import sys

from tests.test_docs import FENCE, PAGES, ROOT

PROGRAM = """
import contextlib, sys, torch, bimetal
from bimetal.backends.targets import find_target
from bimetal.ops.core.cases import Inputs, all_cases
from bimetal.ops.core.op import all_kernels

device, target = torch.device(sys.argv[1]), find_target(sys.argv[2])
assert "dequantize" in [kernel.name for kernel in all_kernels(target)]
(case,) = (case for case in all_cases(target) if case.group == "dequantize")
(expected,) = case.run(Inputs(torch.device("cpu")))
with contextlib.ExitStack() as stack:
    if sys.argv[3] == "True":
        from tests.emulated_gpu import emulated_gpu
        stack.enter_context(emulated_gpu(target.name))
    assert torch.equal(case.run(Inputs(device))[0].cpu(), expected)
    q, scale = torch.randint(-128, 128, (7, 333), dtype=torch.int8), torch.rand(7, 1)
    exact = (q.double() * scale.double()).float()
    for op in (bimetal.dequantize, torch.ops.bimetal.dequantize):
        assert torch.equal(op(q.to(device), scale.to(device)).cpu(), exact)
if sys.argv[3] == "False":
    compiled = torch.compile(bimetal.dequantize, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q.to(device), scale.to(device)).cpu(), exact)
"""


def test_the_worked_example(backend, tmp_path):
    shutil.copytree(ROOT / "bimetal", tmp_path / "bimetal", ignore=shutil.ignore_patterns("__pycache__"))
    for block in FENCE.finditer(PAGES["docs/architecture.md"].read_text(encoding="utf-8")):
        if name := block[1].partition(" ")[2]:
            with (tmp_path / "bimetal" / name.removeprefix("bimetal/")).open("a") as file:
                file.write(f"\n{block[2]}")
    target = backend.gpu.target.name if backend.gpu else "sm_90a"
    command = [sys.executable, "-c", PROGRAM, str(backend.device), target, str(bool(backend.is_emulated))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
