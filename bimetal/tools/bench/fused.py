"""The sections on the fused ops: fused and gated."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import bimetal
from bimetal.backends.kernel_args import dtype_name
from bimetal.formats import GROUP, Format
from bimetal.tiles.config import QUANTIZING, Variant
from bimetal.tools.bench.comparisons import comparison
from bimetal.tools.bench.grid import bind_ours
from bimetal.tools.bench.peers import PEERS
from bimetal.tools.bench.settings import GATED_WEIGHTS, Record, Settings
from bimetal.tools.bench.streaming import check_copied, quantize_in_torch
from bimetal.tools.output import progress
from bimetal.tools.timing import operands
from bimetal.tools.timing.contest import Call, Contest, rest_for
from bimetal.tools.timing.operands import (
    Operand,
    cold_copies,
    dequantize,
    random_matrix,
    random_tokens,
    random_weight,
    relative_error,
)
from bimetal.tools.timing.rig import Rig

_EPS = 1e-5
_OURS, _COPY = "bimetal", "a copy"
_Quantizer = Callable[[Format, Tensor, Tensor | None, Tensor | None], Any]  # of x, and a norm's weight and residual


def _gate(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return functional.silu(gate) * up


def _check(expected: Tensor, result: Any) -> float:
    """Each element to a step of rounding. These values have such long tails that a bound on the norm would be loose."""
    if isinstance(result, tuple):
        q, scale = result
        result = dequantize(q, scale, (1, GROUP if scale.numel() > len(q) else q.shape[1]))
    errors, sizes = (result - expected).abs(), expected.abs()
    if not (errors <= sizes / 8 + sizes.amax(-1, keepdim=True) / 64).all():
        raise ValueError("wrong result: an element is more than a step of rounding off")
    return float(errors.norm() / sizes.norm())


def _formula(x: Tensor, weight: Tensor | None, residual: Tensor | None) -> Tensor:
    if weight is None:
        return _gate(x)
    h = (x if residual is None else residual.add_(x)).float()
    return h * (h.square().mean(-1, keepdim=True) + _EPS).rsqrt() * weight


def _in_torch(wanted: Format, x: Tensor, weight: Tensor | None, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    y = _formula(x, weight, residual)
    q, scale = quantize_in_torch(y.view(-1, wanted.segment(*y.shape)[1]), wanted.dtype)
    return q.view(y.shape), scale


def _in_bimetal(wanted: Format, x: Tensor, weight: Tensor | None, residual: Tensor | None) -> tuple[Tensor, Tensor]:
    if weight is None:
        return bimetal.gated_quantize(x, "silu", wanted.dtype, wanted.granularity)
    return bimetal.rms_norm_quantize(x, weight, _EPS, wanted.dtype, wanted.granularity, residual=residual)


def _in_vllm(wanted: Format, x: Tensor, weight: Tensor | None, residual: Tensor | None) -> Any:
    from vllm import _custom_ops as ops

    if wanted.granularity == "group":
        if weight is None:
            return ops.silu_and_mul_per_block_quant(x, GROUP, wanted.dtype)
        return ops.rms_norm_per_block_quant(x, weight, _EPS, wanted.dtype, [1, GROUP], residual=residual)
    if weight is not None:
        return ops.rms_norm_dynamic_per_token_quant(x, weight, _EPS, wanted.dtype, residual=residual)
    torch.ops._C.silu_and_mul(y := x.new_empty(len(x), x.shape[1] // 2), x)  # it has no fused op for a scale per token
    if wanted.dtype == torch.int8:
        return ops.scaled_int8_quant(y)[:2]
    return ops.scaled_fp8_quant(y, use_per_token_if_dynamic=True)


def _quantizer_records(rig: Rig, op: str, wanted: Format, m: int, cols: int, is_cold: bool) -> Iterator[Record]:
    x = random_matrix(rig, m, cols * (2 if op == "gate" else 1), torch.bfloat16)
    weight = None if op == "gate" else random_matrix(rig, 1, cols, torch.bfloat16)[0]
    residual = random_matrix(rig, m, cols, torch.bfloat16) if "residual" in op else None
    expected = _formula(x, weight, None if residual is None else residual.clone())
    inputs = [x.clone() for _ in range(min(max(operands.COLD_BYTES // x.nbytes, 2), 16) if is_cold else 1)]

    def call(quantizer: _Quantizer, residuals: list[Any], i: int) -> Any:
        return quantizer(wanted, inputs[i], weight, residuals[i])

    torch.compiler.reset()  # or it would stop compiling after a few shapes
    compiled = torch.compile(_in_torch, dynamic=False, fullgraph=True)
    quantizers: dict[str, _Quantizer] = {_OURS: _in_bimetal, "torch.compile": compiled, "vLLM": _in_vllm}
    contest = Contest(rig, len(inputs), launches=8 if is_cold else 64)
    check = functools.partial(_check, expected)
    for name, quantizer in quantizers.items():
        residuals = [None if residual is None else residual.clone() for _ in inputs]
        contest.enter(name, functools.partial(call, quantizer, residuals), check)
    if is_cold:
        contest.enter(_COPY, lambda i: inputs[i - 1].copy_(inputs[i]), functools.partial(check_copied, x))
    times = contest.run()
    if _COPY in times:
        written = m * cols + 4 * math.prod(wanted.scale_shape((m, cols)))
        times[_COPY] *= (x.nbytes * (1 if residual is None else 3) + written) / (2 * x.nbytes)
    case = f"{op}, {dtype_name(wanted.dtype)} per {wanted.granularity}, M={m}"
    for peer in [*list(quantizers)[1:], *[_COPY] * is_cold]:
        yield comparison(contest.failed, times, _OURS, f"{case}, beside {peer}", f"{op}, beside {peer}", peer)


def measure_fused(rig: Rig, settings: Settings) -> Iterator[Record]:
    """Rows are as long as Llama 8B's. The copy moves as many bytes as the op must."""
    formats = dict.fromkeys(
        Format(rig.variant(mode).dtype, "group" if mode == "fp8_block" else "token") for mode in settings.modes
    )
    size = settings.square
    cols = {"norm": size, "norm with residual": size, "gate": size * 7 // 2}
    for op, wanted, m in progress(list(itertools.product(cols, formats, (1, 64, size))), "fused"):
        yield from _quantizer_records(rig, op, wanted, m, cols[op], is_cold=m == size)


def _gated_in_torch(wanted: Format, product: Tensor, *scales: Tensor) -> tuple[Tensor, Tensor]:
    """`torch._int_mm` applies no scales."""
    return _in_torch(wanted, product if product.is_floating_point() else product * scales[0] * scales[1].T, None, None)


def _gated_peers(mode: str, wanted: Format, a: Operand, weight: Operand, copies: list[Tensor]) -> dict[str, Call]:
    """Neither has a gated GEMM, so each runs its plain one, and then its fused gate and quantizer."""
    torch.compiler.reset()
    compiled = torch.compile(_gated_in_torch, dynamic=False, fullgraph=True)
    binds = dict(PEERS["torch"](mode.removesuffix("_fast"), weight, copies))
    multiply = binds.get("scaled_mm_fast" if mode == "fp8_fast" else "scaled_mm", next(iter(binds.values())))(a)
    by_column = a.scale.T.contiguous().T

    def in_vllm(i: int) -> Any:
        from vllm import _custom_ops as ops

        product = ops.cutlass_scaled_mm(a.q, copies[i].T, by_column, weight.scale.T, torch.bfloat16)
        return _in_vllm(wanted, product, None, None)

    return {"torch.compile": lambda i: compiled(wanted, multiply(i), a.scale, weight.scale), "vLLM": in_vllm}


def _gated_records(
    rig: Rig, mode: str, a: Operand, weight: Operand, copies: list[Tensor], faces_peers: bool
) -> Iterator[Record]:
    product = a.real @ weight.real.t()
    expected, fast = _gate(product), mode == "fp8_fast"
    wanted = Format(a.q.dtype, "group" if mode == "fp8_block" else "token")
    plain = bind_ours(mode, weight, copies, a)

    def gated(op: Any, i: int) -> Any:
        return op(a.q, copies[i], a.scale, weight.scale, fast_accum=fast)

    contest, check = Contest(rig, len(copies)), functools.partial(_check, expected)
    contest.enter("gemm", plain, functools.partial(relative_error, expected=product))
    contest.enter("gated_gemm", functools.partial(gated, bimetal.gated_gemm), check)
    contest.enter("gemm and gated_quantize", lambda i: _in_bimetal(wanted, plain(i), None, None), check)
    contest.enter("gated_gemm_quantize", functools.partial(gated, bimetal.gated_gemm_quantize), check)
    for name, call in (peers := _gated_peers(mode, wanted, a, weight, copies) if faces_peers else {}).items():
        contest.enter(name, call, check)
    times, (m, n) = contest.run(rest=rest_for(len(a.q))), product.shape
    for baseline in ("gemm", "gemm and gated_quantize", *peers):
        ours = "gated_gemm" if baseline == "gemm" else "gated_gemm_quantize"
        group = f"{mode}, {ours} beside {baseline}"
        yield comparison(contest.failed, times, ours, f"{group}, {n}x{a.q.shape[1]}, M={m}", group, baseline)


def measure_gated(rig: Rig, settings: Settings) -> Iterator[Record]:
    weights, variants = settings.weights or GATED_WEIGHTS, [rig.variant(mode) for mode in settings.modes]
    variants += [dataclasses.replace(variant, gating="gated") for variant in variants]
    variants += [Variant.of_mode(QUANTIZING, each.dtype) for each in variants if each.summation == "block"]
    rig.compile_for(settings.shapes(weights), dict.fromkeys(variants))
    for mode, (n, k) in progress(list(itertools.product(settings.modes, weights)), "gated"):
        weight = random_weight(rig, mode, n, k)
        # As in a model, so that the gates are on the curved part of the activation.
        weight = Operand(weight.q, weight.scale / k**0.5, weight.real / k**0.5)
        copies = cold_copies(weight.q)
        for m in settings.tokens:
            faces_peers = "torch" in settings.peers and (n, k) == weights[0] and m in (1, 64, settings.square)
            yield from _gated_records(rig, mode, random_tokens(rig, mode, m, k), weight, copies, faces_peers)
