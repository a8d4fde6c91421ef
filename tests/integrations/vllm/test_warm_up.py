"""After warming up, no number of tokens loads a kernel."""

import pytest
import torch

import bimetal
from bimetal.formats import Format
from bimetal.ops.warm_up import warm_up_linear, warm_up_moe
from tests.integrations.vllm.idle_gpu import idle_gpu

FP8 = torch.float8_e4m3fn
SCHEMES = [(torch.int8, "token"), (FP8, "token"), (FP8, "block")]
TOKENS = [1, 2, 17, 300, *torch.logspace(1, 4.3, 20).int().tolist()]
cases = pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
schemes = pytest.mark.parametrize(("weight_type", "granularity"), SCHEMES)


def empty_weight(shape, dtype, granularity):
    return torch.empty(shape, dtype=dtype), torch.empty(Format(dtype, granularity).scale_shape(shape))


@cases
@schemes
@pytest.mark.parametrize(
    ("n", "k", "x_type"),
    [(1024, 4096, torch.bfloat16), (1000, 512, torch.float16), (512, 256, torch.float32)],  # a table tunes the first
)
def test_linear_layers(target, weight_type, granularity, n, k, x_type):
    weight, scale = empty_weight((n, k), weight_type, granularity)
    inputs = weight_type, "group" if granularity == "block" else "token"
    with idle_gpu(target) as loaded:
        warm_up_linear(weight, scale, x_type, has_zero_point=False, fast_accum=True)
        ready = set(loaded)
        for tokens in TOKENS:
            y = bimetal.linear(x := torch.empty(tokens, k, dtype=x_type), weight, scale, fast_accum=True)
            q, q_scale = bimetal.rms_norm_quantize(x, torch.empty(k), 1e-6, *inputs)
            bimetal.gated_quantize(y, "silu", *inputs)
            if granularity != "block" or n % 256 == 0:
                bimetal.gated_gemm(q, weight, q_scale, scale, out_dtype=x_type, fast_accum=True)
            if granularity == "block" and n % 256 == 0:
                bimetal.gated_gemm_quantize(q, weight, q_scale, scale)
        assert loaded == ready


@cases
def test_zero_points(target):
    weight, scale = empty_weight((1024, 512), torch.int8, "token")
    with idle_gpu(target) as loaded:
        warm_up_linear(weight, scale, torch.bfloat16, has_zero_point=True, fast_accum=True)
        ready = set(loaded)
        for tokens in TOKENS:
            q, q_scale, zero_point = bimetal.quantize_asymmetric(torch.empty(tokens, 512, dtype=torch.bfloat16))
            bimetal.gemm(q, weight, q_scale, scale, a_zero_point=zero_point)
        assert loaded == ready


@cases
@schemes
def test_experts(target, weight_type, granularity):
    experts, width, inner = 32, 512, 256
    up = empty_weight((experts, 2 * inner, width), weight_type, granularity)
    down = empty_weight((experts, width, inner), weight_type, granularity)
    with idle_gpu(target) as loaded:
        warm_up_moe(up[0].device, experts, width, inner, weight_type, granularity == "block", torch.bfloat16, True)
        ready = set(loaded)
        for tokens in TOKENS:
            x, ids = torch.empty(tokens, width, dtype=torch.bfloat16), torch.empty(tokens, 4, dtype=torch.int32)
            bimetal.moe(x, *up, *down, ids, torch.empty(tokens, 4), fast_accum=True)
        assert loaded == ready
