"""Any view of any argument gives the bits that a dense tensor does."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import bimetal
from tests.support import Guarded, assert_gemm, assert_same_bits, embedded, random_operand, random_problem, random_scale

VIEWS = {
    "padded rows": lambda tensor: embedded(tensor, pad=256),
    "oddly padded rows": lambda tensor: embedded(tensor, pad=3),
    "odd start": lambda tensor: embedded(tensor, offset=1),
    "transposed": lambda tensor: tensor.t().contiguous().t(),
    "every other column": lambda tensor: torch.stack([tensor, tensor], -1)[..., 0],
}


@pytest.mark.parametrize("view", VIEWS)
def test_views_of_each_input(backend, dtype, view):
    problem = (*random_problem(40, 136, 256, dtype, backend.device), torch.randn(136, device=backend.device))
    dense = bimetal.gemm(*problem)
    assert_gemm(dense, *problem)
    for index, tensor in enumerate(problem):
        assert_same_bits(bimetal.gemm(*problem[:index], VIEWS[view](tensor), *problem[index + 1 :]), dense)


def test_expanded_inputs(backend):
    dense = (*random_problem(40, 136, 256, torch.int8, backend.device), torch.randn(136, device=backend.device))
    problem = [tensor[:1].expand_as(tensor) for tensor in dense]
    assert_gemm(bimetal.gemm(*problem), *problem)


def test_leading_dimensions_that_do_not_merge(backend):
    _, b, _, b_scale = random_problem(1, 136, 256, torch.int8, backend.device)
    a = random_operand((2, 30, 256), torch.int8, backend.device)[:, :20]
    a_scale = random_scale((20, 2), backend.device).t()
    out = torch.zeros(2, 25, 136, device=backend.device)
    bimetal.gemm(a, b, a_scale, b_scale, out=out[:, :20])
    assert_gemm(out[:, :20], a, b, a_scale, b_scale)
    assert not out[:, 20:].any()


@pytest.mark.parametrize(("pad", "offset"), [(8, 0), (3, 0), (0, 1)])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32, torch.int8])
def test_padded_or_unaligned_out(backend, out_dtype, pad, offset):
    problem = random_problem(40, 136, 256, torch.int8, backend.device)
    out = Guarded((40, 136), out_dtype, backend.device, pad, offset)
    bimetal.gemm(*problem, out=out.tensor)
    assert_gemm(out.check(), *problem)


def test_transposed_out_with_beta(backend):
    problem = random_problem(40, 136, 256, torch.int8, backend.device)
    previous = torch.randn(136, 40, device=backend.device).t()
    assert_gemm(bimetal.gemm(*problem, out=previous.clone(), beta=0.5), *problem, beta=0.5, previous=previous)


def test_out_beside_an_input_in_one_buffer(backend):
    a, *rest = random_problem(40, 136, 256, torch.int8, backend.device)
    buffer = torch.zeros(40, 400, dtype=torch.int8, device=backend.device)
    result = bimetal.gemm(buffer[:, :256].copy_(a), *rest, out=buffer[:, 256:392])
    assert_gemm(result, a, *rest)


class TorchOps(TorchDispatchMode):
    """Records what torch is asked to do inside our ops."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("k", [256, 250])
def test_padded_rows_are_not_copied_and_torch_computes_nothing(backend, monkeypatch, k):
    a, b, a_scale, b_scale = random_problem(40, 136, k, torch.int8, backend.device)
    problem = embedded(a, pad=384 - k), embedded(b, pad=512 - k), a_scale, b_scale
    out = Guarded((40, 136), torch.bfloat16, backend.device, pad=24)
    monkeypatch.setattr("bimetal.ops.core.op.count_dispatch_modes", lambda: 0)
    with TorchOps() as ops:
        bimetal.gemm(*problem, out=out.tensor)
    assert ops.names <= {"view", "empty", "zeros"}  # the strides, and split-K's workspace
    assert_gemm(out.check(), *problem)


@pytest.mark.needs("hardware")
def test_offsets_past_32_bits(backend):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs a GPU with 12 GiB free")
    m, n, k = 80000, 28672, 32
    a, b, a_scale, b_scale = random_problem(m, n, k, torch.int8, backend.device)
    out = torch.full((m + 1, n), 7.0, dtype=torch.bfloat16, device=backend.device)
    bimetal.gemm(a, b, a_scale, b_scale, out=out[:m])
    assert_gemm(out[m - 9 : m], a[-9:], b, a_scale[-9:], b_scale)
    assert (out[m] == 7).all()

    del out
    wide = torch.empty(600, 1 << 23, dtype=torch.int8, device=backend.device)[:, :k].copy_(a[:600])
    assert_gemm(bimetal.gemm(wide, wide, 0.01, 0.01), wide, wide, 0.01, 0.01)
