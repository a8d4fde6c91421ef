"""Bad input gets an error that names the argument, and nothing is written."""

import pytest
import torch

import bimetal
from tests.support import FNUZ, FP8, Guarded, random_operand, random_problem, random_scale

M, N, K = 5, 136, 256


def ones(*shape, dtype=torch.float32):
    return lambda device: torch.ones(shape, device=device).to(dtype)


GEMM_ERRORS = [
    ({"a": ones(M, K)}, TypeError, "a's dtype is float32; it must be int8"),
    ({"a": [[1]]}, TypeError, "a is list; it must be a tensor"),
    ({"a": ones(dtype=torch.int8)}, ValueError, r"a has shape \[\]"),
    ({"b": ones(N, K, dtype=FP8)}, TypeError, "b's dtype is float8_e4m3fn; it must be int8"),
    ({"b": ones(N, K, dtype=torch.uint8)}, TypeError, "b's dtype is uint8"),
    ({"b": ones(K, N, dtype=torch.int8)}, ValueError, r"b has shape \[256, 136\].*K = 256"),
    ({"a": ones(2, M, K, dtype=torch.int8), "b": ones(3, N, K, dtype=torch.int8)}, ValueError, "a has.*batch of 3"),
    ({"a_scale": ones(M + 1)}, ValueError, r"a_scale has shape \[6\]; it must be one element, \[5\] or \[5, 1\]"),
    ({"a_scale": None}, TypeError, "a_scale is NoneType; it must be a tensor or a number"),
    ({"a_scale": ones(M, dtype=torch.float64)}, TypeError, "a_scale's dtype is float64"),
    ({"a_scale": ones(M, 2)}, ValueError, r"b_scale has shape \[136\]; with a_scale's 1x128 groups.*\[2, 2\]"),
    ({"b_scale": ones(2, 2)}, ValueError, r"b_scale has 128x128 blocks, so a_scale must.*\[5, 2\]"),
    ({"a_scale": ones(M, 2), "b_scale": ones(2, 2)}, ValueError, "block scales need FP8"),
    ({"b_scale": ones(N, 2)}, ValueError, r"b_scale has shape \[136, 2\]"),
    ({"b_scale": torch.ones(N, device="meta")}, ValueError, "b_scale is on meta; it must be on"),
    ({"bias": ones(M)}, ValueError, r"bias has shape \[5\]; it must be \[136\]"),
    ({"bias": 1.0}, TypeError, "bias is float; it must be a tensor"),
    ({"out_scale": ones(N)}, ValueError, r"out_scale has shape \[136\]; it must be one element"),
    ({"a_zero_point": ones(M)}, TypeError, "a_zero_point's dtype is float32; it must be int32"),
    ({"a_zero_point": 128}, ValueError, "a_zero_point is 128; it must be from -128 to 127"),
    ({"activation": "tanh"}, ValueError, "activation is 'tanh'; it must be None, 'relu', 'gelu' or 'silu'"),
    ({"activation": ["relu"]}, ValueError, r"activation is \['relu'\]"),
    ({"beta": ones(3)}, TypeError, "beta is Tensor; it must be a number"),
    ({"alpha": "2"}, TypeError, "alpha is str; it must be a number"),
    ({"config": {"loop": "mma", "stage": 2}}, ValueError, "config: unknown key 'stage'; did you mean 'stages'"),
    ({"config": 3}, TypeError, "config is int"),
    ({"out": ones(M, N + 1)}, ValueError, r"out has shape \[5, 137\]; it must be \[5, 136\]"),
    ({"out": ones(M, N, dtype=torch.int32)}, TypeError, "out's dtype is int32"),
    ({"out": lambda device: torch.ones(1, N, device=device).expand(M, N)}, ValueError, "out has strides.*share memory"),
    ({"out": None, "beta": 1.0}, ValueError, "beta is 1.0, which adds to out"),
    ({"out": None, "out_dtype": torch.float64}, TypeError, "out_dtype is float64"),
]


def test_gemm_names_what_is_wrong_and_leaves_out_alone(backend):
    a, b, a_scale, b_scale = random_problem(M, N, K, torch.int8, backend.device)
    out = Guarded((M, N), torch.bfloat16, backend.device)
    for changes, error, message in GEMM_ERRORS:
        arguments = {"a": a, "b": b, "a_scale": a_scale, "b_scale": b_scale, "out": out.tensor}
        arguments |= {name: value(backend.device) if callable(value) else value for name, value in changes.items()}
        with pytest.raises(error, match=message):
            bimetal.gemm(**arguments)
        assert out.is_untouched()


@pytest.mark.needs("hardware")
@pytest.mark.parametrize("name", ["b", "a_scale", "b_scale", "bias", "out"])
def test_a_tensor_left_on_the_cpu(backend, name):
    values = (*random_problem(M, N, K, torch.int8, backend.device), torch.ones(N, device=backend.device))
    out = Guarded((M, N), torch.bfloat16, backend.device)
    arguments = dict(zip(("a", "b", "a_scale", "b_scale", "bias", "out"), (*values, out.tensor), strict=True))
    with pytest.raises(ValueError, match=f"{name} is on cpu; it must be on cuda:0"):
        bimetal.gemm(**{**arguments, name: arguments[name].cpu()})
    assert out.is_untouched()


@pytest.mark.parametrize(("k", "zero_point"), [(131072, None), (65794, 0)])
def test_an_int8_sum_that_could_overflow(k, zero_point):
    a = torch.zeros(1, k, dtype=torch.int8)
    with pytest.raises(ValueError, match=f"K is {k}; it must be at most {k - 1}"):
        bimetal.gemm(a, a, 1.0, 1.0, a_zero_point=zero_point)


def test_zero_points_need_int8():
    with pytest.raises(TypeError, match="zero points need int8"):
        bimetal.gemm(*random_problem(M, N, K, FP8), a_zero_point=0)


@pytest.mark.needs("gpu")
def test_fp8_kinds_that_the_chip_lacks(backend):
    for kind in (FP8, FNUZ):
        problem = random_problem(M, N, K, kind, backend.device)
        if kind in backend.operand_types:
            assert bimetal.gemm(*problem).isfinite().all()
        else:
            with pytest.raises(TypeError, match="quantize to int8" if kind == FP8 else "use float8_e4m3fn"):
                bimetal.gemm(*problem)


@pytest.mark.needs("gpu")
def test_a_config_too_big_for_the_chip(backend):
    config = bimetal.TileConfig("mma", 128, 128, 512, 2, 4, 2)
    with pytest.raises(ValueError, match=r"config is \{loop: mma, m: 128.*cannot run int8"):
        bimetal.gemm(*random_problem(M, N, K, torch.int8, backend.device), config=config)


def test_out_may_not_overlap_an_input(backend):
    """The first call makes the plan, which the overlapping ones then share."""
    buffer = random_operand((3 * 64, 64), torch.int8, backend.device)
    a, b, before = buffer[:64], buffer[64:128], buffer[:128].clone()
    bimetal.gemm(a, b, 1.0, 1.0, out=buffer[128:])
    for name, out in (("a", a), ("b", buffer[127:191])):
        with pytest.raises(ValueError, match=f"out shares memory with {name}"):
            bimetal.gemm(a, b, 1.0, 1.0, out=out)
    assert torch.equal(buffer[:128], before)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": torch.ones(4, 8, dtype=torch.int8)}, TypeError, "x's dtype is int8"),
        ({"x": 1.0}, TypeError, "x is float; it must be a tensor"),
        ({"dtype": torch.uint8}, TypeError, "dtype is uint8"),
        ({"granularity": "row"}, ValueError, "granularity is 'row'"),
        ({"x": torch.ones(8), "granularity": "block"}, ValueError, r"x has shape \[8\]"),
        ({"scale": torch.ones(8)}, ValueError, r"scale has shape \[8\]; it must be one element, \[4, 1\] or \[4\]"),
        ({"scale": 0.0}, ValueError, "scale is 0.0; it must be positive"),
        ({"scale": "1"}, TypeError, "scale is str"),
    ],
)
def test_quantize_errors(arguments, error, message):
    with pytest.raises(error, match=message):
        bimetal.quantize(**{"x": torch.ones(4, 8), **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.ones(N, K)}, "weight's dtype is float32"),
        ({"x": torch.ones(M, K + 1)}, r"weight has shape \[136, 256\].*\[5, 257\]"),
        ({"weight_scale": torch.ones(7)}, r"weight_scale has shape \[7\]"),
        ({"input_scale": torch.ones(7)}, r"input_scale has shape \[7\]"),
        ({"bias": torch.ones(7)}, r"bias has shape \[7\]"),
    ],
)
def test_linear_uses_its_own_names(arguments, message):
    good = {"x": torch.ones(M, K), "weight": random_operand((N, K), torch.int8), "weight_scale": random_scale((N,))}
    with pytest.raises((TypeError, ValueError), match=message):
        bimetal.linear(**{**good, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": random_operand((1, 16, 2, 2), torch.int8)}, "x's dtype is int8"),
        ({"x": random_operand((16, 2, 2), FP8)}, r"x has shape \[16, 2, 2\]; it must be \[B, C, H, W\]"),
        ({"weight": random_operand((8, 16, 3, 3), FP8)}, r"weight has shape \[8, 16, 3, 3\]"),
        ({"output_scale": None}, "output_scale is NoneType"),
        ({"input_scale": "1"}, "input_scale is str"),
    ],
)
def test_conv1x1_errors(arguments, message):
    good = {"x": random_operand((1, 16, 2, 2), FP8), "weight": random_operand((8, 16), FP8), "bias": None}
    with pytest.raises((TypeError, ValueError), match=message):
        bimetal.conv1x1(**{**good, "input_scale": 1.0, "weight_scale": 1.0, "output_scale": 1.0, **arguments})
