"""shuffle_weight, and our GEMM on a shuffled weight."""

import pytest
import torch

import bimetal
from bimetal.ops.gemm.problem import Operands, Options
from bimetal.ops.gemm.shuffled import plan_shuffled
from tests.support import FP8, Guarded, assert_gemm, assert_same_bits, bits, random_operand, random_problem


def by_formula(weight, group_rows):
    """Puts each element where the layout's definition says."""
    rows, length = weight.shape
    n, k = torch.arange(rows)[:, None], torch.arange(length)
    offsets = (n // group_rows * (length // 16) + k // 16) * group_rows * 16 + n % group_rows * 16 + k % 16
    result = torch.empty(rows * length, dtype=torch.uint8)
    result[offsets.flatten()] = bits(weight).flatten()
    return result.view(rows, length).view(weight.dtype)


@pytest.mark.needs("native")
@pytest.mark.parametrize("group_rows", [16, 32])
def test_layout(backend, dtype, group_rows):
    weights = random_operand((2, 96, 64), dtype, backend.device)
    for weight in (weights[0], weights[1].T, weights[0, :32, 32:]):
        shuffled = bimetal.shuffle_weight(weight, (group_rows, 16))
        assert shuffled.shuffled_layout == (group_rows, 16)
        assert_same_bits(shuffled, by_formula(weight, group_rows))
    assert_same_bits(bimetal.shuffle_weight(weights, [group_rows, 16])[1], by_formula(weights[1], group_rows))


def test_bad_arguments():
    weight = random_operand((48, 64), torch.int8)
    for arguments, error, message in [
        ((weight.float(),), TypeError, "w's dtype is float32"),
        ((weight, (32, 16)), ValueError, r"w has shape \[48, 64\]; it must be a multiple of 32 rows"),
        ((weight[:, :48],), ValueError, "of 32 columns"),
        ((weight[0],), ValueError, r"w has shape \[64\]"),
        ((weight, (16, 32)), ValueError, r"layout is \(16, 32\)"),
        ((bimetal.shuffle_weight(weight),), ValueError, r"shuffled with layout \(16, 16\)"),
    ]:
        with pytest.raises(error, match=message):
            bimetal.shuffle_weight(*arguments)
    with pytest.raises(ValueError, match="needs a plain"):
        bimetal.gemm(weight, bimetal.shuffle_weight(weight), 1.0, 1.0)


def test_as_a_torch_op():
    weight = random_operand((32, 64), torch.int8)
    torch.library.opcheck(torch.ops.bimetal.shuffle_weight, (weight, [32, 16]))
    shuffled = torch.compile(bimetal.shuffle_weight, backend="aot_eager", fullgraph=True)(weight)
    assert shuffled.shuffled_layout == (16, 16)
    assert_same_bits(shuffled, by_formula(weight, 16))


def test_gemm_reads_groups_of_16_rows(backend, dtype):
    a, b, a_scale, b_scale = random_problem(19, 80, 288, dtype, backend.device)
    out = Guarded((19, 80), torch.float16, backend.device)
    operands = Operands(a, bimetal.shuffle_weight(b), a_scale, b_scale, out=out.tensor)
    plan_shuffled(operands, Options(shuffle_rows=16))(*operands)
    assert_gemm(out.check(), a, b, a_scale, b_scale)


def test_fp8_padding_inside_a_chunk_is_refused():
    a, b = random_operand((1, 24), FP8), bimetal.shuffle_weight(random_operand((16, 32), FP8))
    with pytest.raises(ValueError, match="K is 24; with a shuffled FP8 weight"):
        plan_shuffled(Operands(a, b, 1.0, 1.0), Options(shuffle_rows=16))
