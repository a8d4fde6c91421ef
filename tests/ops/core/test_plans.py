"""What every declared op gets: shared plans, errors in its caller's names, and a way round private APIs."""

import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import Tensor

import bimetal
from bimetal.backends.targets import find_target
from bimetal.ops.core.cases import Inputs, all_cases
from bimetal.ops.core.plans import planned
from bimetal.ops.core.refusals import calling, refusal


def test_calls_share_a_plan_only_if_they_are_alike():
    made = []

    def planner(x: Tensor, y: Tensor | float, alpha: float = 1.0, mode: int = 0):
        number = len(made)
        made.append(number)
        return lambda x, y, alpha: number

    for_types = planned(planner, pytest.fail)

    def run(*arguments):
        return for_types(*map(type, arguments))(*arguments)

    memory = torch.zeros(64)
    x, other = memory[:8].view(2, 4), memory[16:24].view(2, 4)
    unlike = [
        (x, 2.0, 1.0, 0),
        (x, 2, 1.0, 0),
        (x, 2.0, 3.0, 0),
        (x, 2.0, 1.0, 1),
        (x, 2.0, 1.0, True),
        (x, other, 1.0, 0),
        (x, other.T, 1.0, 0),
        (x, other.view(torch.int32), 1.0, 0),
        (x, memory[17:25].view(2, 4), 1.0, 0),
        (x, memory[16:32].view(2, 8)[:, :4], 1.0, 0),
    ]
    for _ in range(2):
        assert [run(*arguments) for arguments in unlike] == list(range(len(unlike)))
    assert [run(other, 7.0, 1.0, 0), run(x, 2.0, 9.0, 0), run(other, x, 1.0, 0)] == [0, 2, 5]
    assert run(x, x, 1.0, 0) == run(x, x, 1.0, 0)


def test_a_parameter_may_have_any_plain_name():
    def planner(key: Tensor, plan: Tensor, at: float, run: int):
        return lambda key, plan, at: (key + plan).item() * at + run

    arguments = torch.tensor(1), torch.tensor(2), 10.0, 4
    run = planned(planner, pytest.fail)(*map(type, arguments))
    assert [run(*arguments), run(*arguments)] == [34, 34]


def test_a_plan_keeps_no_tensor(backend):
    made = []

    class Watched(Inputs):
        def __getattribute__(self, name):
            found = super().__getattribute__(name)
            if name not in ("normal", "integers", "operand", "scale", "filled"):
                return found

            def make(*shape, **options):
                made.append(weakref.ref((tensor := found(*shape, **options)).untyped_storage()))
                return tensor

            return make

    bimetal.reload_configs()
    cases = all_cases(backend.gpu.target if backend.gpu else find_target("gfx942"))
    for case in {case.group.partition(",")[0]: case for case in reversed(cases)}.values():
        if not case.kernels:
            case.run(Watched(backend.device))
    gc.collect()
    assert len(made) > 20
    assert [storage for storage in made if storage() is not None] == []


def test_only_names_are_renamed():
    def op(activation):
        raise refusal(ValueError, "a", f" is {activation}, unlike ", "b")

    with pytest.raises(ValueError, match=r"^x is a is b's, unlike b$"):
        calling({"a": "x"}, op, "a is b's")
    weight = torch.ones(8, 16, dtype=torch.int8)
    with pytest.raises(ValueError, match="activation is 'a_scale'"):
        bimetal.linear(torch.ones(2, 16), weight, 1.0, activation="a_scale")


def test_a_declared_op_is_an_ordinary_function():
    assert pickle.loads(pickle.dumps(bimetal.gemm)) is bimetal.gemm
    assert bimetal.gemm.__annotations__["return"] is Tensor
    with pytest.raises(TypeError, match=r"gemm\(\) got an unexpected keyword argument 'alfa'"):
        bimetal.gemm(*[None] * 4, alfa=2)


WITHOUT_PRIVATE_APIS = """
import pkgutil, sys, torch
asked, resolve_name = [], pkgutil.resolve_name
pkgutil.resolve_name = lambda name: (asked.append(name), resolve_name(name + "_which_is_gone"))
import bimetal
options = bimetal.compile_options()
pkgutil.resolve_name = resolve_name
assert len(asked) >= 8, asked
x, weight = torch.randn(5, 256), torch.randint(-128, 128, (64, 256), dtype=torch.int8)
scale = x.abs().amax(1, keepdim=True) / 127
expected = (x / scale).round().double() @ weight.double().T * scale
x, weight, out = x.to(sys.argv[1]), weight.to(sys.argv[1]), torch.zeros(5, 64, device=sys.argv[1])
for rows in (x, x, x.T.contiguous().T):
    torch.testing.assert_close(bimetal.linear(rows, weight, 1.0).cpu(), expected.float())
q, scale = bimetal.quantize(x)
assert bimetal.gemm(q, weight, scale, 1.0, out=out) is out and out._version > 0
compiled = torch.compile(lambda x: bimetal.linear(x, weight, 1.0), fullgraph=True, options=options)
assert torch.equal(compiled(x), out)
"""


@pytest.mark.needs("native")
def test_the_ops_run_on_a_torch_without_its_private_apis(backend):
    command = [sys.executable, "-c", WITHOUT_PRIVATE_APIS, str(backend.device)]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
