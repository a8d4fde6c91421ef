"""Other libraries' GEMMs. A peer yields its contestants for one weight, or raises if it is absent."""

import copy
import ctypes
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bimetal.ops.gemm.shuffle import shuffle_weight
from bimetal.tools.timing.contest import Call
from bimetal.tools.timing.operands import Operand

Bind = Callable[[Operand], Call]  # takes the tokens, and does whatever need not be timed
# "fast" in a name means fast accumulation. Names that agree up to a "/" are tiles of one peer, whose best counts.
Contestants = Iterator[tuple[str, Bind]]


def _output(a: Operand, weight: Operand) -> Tensor:
    return torch.empty(len(a.q), len(weight.q), dtype=torch.bfloat16, device=a.q.device)


def _torch(mode: str, weight: Operand, copies: list[Tensor]) -> Contestants:
    columns, column_scale = [q.t() for q in copies], weight.scale.t()

    def scaled_mm(a: Operand, fast: bool = False) -> Call:
        scale = a.scale.t().contiguous().t() if mode == "fp8_block" else a.scale
        return lambda i: torch._scaled_mm(
            a.q, columns[i], scale, column_scale, out_dtype=torch.bfloat16, use_fast_accum=fast
        )

    if mode == "int8":
        yield "int_mm_unscaled", lambda a: lambda i: torch._int_mm(a.q, columns[i])
    else:
        yield "scaled_mm", scaled_mm
    if mode == "fp8":
        yield "scaled_mm_fast", functools.partial(scaled_mm, fast=True)


def _bf16(mode: str, weight: Operand, copies: list[Tensor]) -> Contestants:
    if mode != "int8":
        return
    columns = [weight.real.bfloat16().t() for _ in copies]

    def bind(a: Operand) -> Call:
        x = a.real.bfloat16()
        return lambda i: x @ columns[i]

    yield "bf16_matmul", bind


def _cutlass(mode: str, weight: Operand, copies: list[Tensor]) -> Contestants:
    if mode == "fp8_block":
        return
    folder = Path(os.environ.get("CUTLASS_PEERS") or ".build/cutlass")
    if not (paths := sorted(folder.glob(f"{mode}_[0-9]*.so"))):
        raise FileNotFoundError(f"no builds in {folder}; run benchmarks/cutlass/build.sh, and set CUTLASS_PEERS")

    def bind(gemm: Any, a: Operand) -> Call:
        out = _output(a, weight)

        def call(i: int) -> Tensor:
            pointers = (tensor.data_ptr() for tensor in (a.q, copies[i], a.scale, weight.scale, out))
            if status := gemm(*pointers, len(a.q), *weight.q.shape, torch.cuda.current_stream().cuda_stream):
                raise RuntimeError(f"CUTLASS status {status}")
            return out

        return call

    for path in paths:
        gemm = ctypes.CDLL(str(path.absolute())).gemm
        gemm.argtypes = [*[ctypes.c_void_p] * 5, *[ctypes.c_int] * 3, ctypes.c_void_p]
        yield f"{'cutlass' if mode == 'int8' else 'cutlass_fast'}/{path.stem}", functools.partial(bind, gemm)


def _deepgemm(mode: str, weight: Operand, copies: list[Tensor]) -> Contestants:
    if mode != "fp8_block":
        return
    import deep_gemm

    deep_gemm._C.set_pdl(True)  # overlapped launches, which are off by default

    def bind(a: Operand) -> Call:
        scale, out = deep_gemm.get_mn_major_tma_aligned_tensor(a.scale), _output(a, weight)

        def call(i: int) -> Tensor:
            deep_gemm.fp8_gemm_nt((a.q, scale), (copies[i], weight.scale), out)
            return out

        return call

    yield "deepgemm", bind


def with_own_tensors(layer: torch.nn.Module) -> torch.nn.Module:
    """A copy that shares the layer's settings, which are slow to work out, but none of its device memory."""
    twin = copy.copy(layer)
    twin._parameters = {
        name: None if tensor is None else torch.nn.Parameter(tensor.detach().clone(), requires_grad=False)
        for name, tensor in layer._parameters.items()
    }
    twin._buffers = {name: None if tensor is None else tensor.clone() for name, tensor in layer._buffers.items()}
    return twin


def humming_layer(mode: str, weight: Operand) -> Any:
    """For a weight, or a stack of experts."""
    from humming.layer import HummingLayer

    dtype = "int8" if mode == "int8" else "float8e4m3"
    weight_config: dict[str, Any] = {"dtype": dtype}
    input_config: dict[str, Any] = {"dtype": dtype}
    if mode == "fp8_block":
        weight_config = {"quant_method": "fp8", "weight_block_size": (128, 128)}
        input_config["group_size"] = 128
    *stack, n, k = weight.q.shape
    options = {"num_experts": stack[0] if stack else None, "torch_dtype": torch.bfloat16}
    layer = HummingLayer(n, k, weight_config, input_config, **options).cuda()
    if mode == "fp8_block":
        layer.load_from_tensors({"weight": weight.q, "weight_scale_inv": weight.scale})
    else:
        layer.load_from_unquantized(weight.real.bfloat16())
    layer.transform()
    return layer


def _humming(mode: str, weight: Operand, copies: list[Tensor]) -> Contestants:
    layer = humming_layer(mode, weight)
    layers = [layer, *(with_own_tensors(layer) for _ in copies[1:])]
    yield "humming", lambda a: lambda i: layers[i](a.q, input_scale=a.scale)


def _mslk(mode: str, weight: Operand, copies: list[Tensor]) -> Contestants:
    if mode == "int8":
        return
    importlib.import_module("mslk")
    ops, weight_scale = torch.ops.mslk, weight.scale.t().contiguous()

    def by_row(fast: bool, a: Operand) -> Call:
        return lambda i: ops.f8f8bf16_rowwise(a.q, copies[i], a.scale, weight.scale, None, fast)

    def by_group(a: Operand) -> Call:
        scale = a.scale.t().contiguous()
        return lambda i: ops.f8f8bf16_groupwise(a.q, copies[i], scale, weight_scale)

    yield "mslk", by_group if mode == "fp8_block" else functools.partial(by_row, False)
    if mode == "fp8":
        yield "mslk_fast", functools.partial(by_row, True)


def _aiter(mode: str, weight: Operand, copies: list[Tensor]) -> Contestants:
    """Each call takes its kernel from AITER's tuned tables."""
    aiter, shuffled = importlib.import_module("aiter"), [shuffle_weight(q) for q in copies]

    def bind(gemm: Any, weights: list[Tensor], *rest: Tensor) -> Bind:
        return lambda a: lambda i: gemm(a.q, weights[i], a.scale, weight.scale, *rest)

    def by_column(a: Operand) -> Call:
        scale = a.scale.t().contiguous().t()
        return lambda i: aiter.gemm_a8w8_blockscale_bpreshuffle(a.q, shuffled[i], scale, weight.scale)

    yield "aiter/plain", bind(aiter.gemm_a8w8_blockscale if mode == "fp8_block" else aiter.gemm_a8w8, copies)
    if mode == "int8":  # its asm must have a bias
        yield "aiter/shuffled", bind(aiter.gemm_a8w8_ASM, shuffled, weight.scale.new_zeros(1, len(weight.q)))
    else:
        yield "aiter/shuffled", by_column if mode == "fp8_block" else bind(aiter.gemm_a8w8_bpreshuffle, shuffled)


@functools.cache
def _hipblaslt_matmul() -> Any:
    aiter = importlib.import_module("aiter")
    aiter.hipb_create_extension()  # each call would allocate another workspace
    return aiter.hipb_mm


def _hipblaslt(mode: str, weight: Operand, copies: list[Tensor]) -> Contestants:
    """Through AITER's binding, which unlike torch's reaches the kernels for shuffled weights."""
    if mode != "fp8":
        return
    matmul = functools.partial(
        _hipblaslt_matmul(), solution_index=-1, out_dtype=torch.bfloat16, scaleB=weight.scale.t()
    )

    def bind(columns: list[Tensor], is_shuffled: bool) -> Bind:
        return lambda a: lambda i: matmul(a.q, columns[i], scaleA=a.scale, bpreshuffle=is_shuffled)

    yield "hipblaslt/plain", bind([q.t() for q in copies], False)
    yield "hipblaslt/shuffled", bind([shuffle_weight(q).t() for q in copies], True)


PEERS = {
    "torch": _torch,
    "bf16": _bf16,
    "cutlass": _cutlass,
    "deepgemm": _deepgemm,
    "humming": _humming,
    "mslk": _mslk,
    "aiter": _aiter,
    "hipblaslt": _hipblaslt,
}
