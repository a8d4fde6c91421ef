"""From a gemm call to the plan that runs it: on a GPU as it is, on a GPU after repacking, or on the CPU."""

import functools
import itertools
from collections.abc import Callable
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from bimetal.backends.cpu import gemm as cpu
from bimetal.backends.cpu.activations import activate, gated
from bimetal.backends.cpu.numbers import round_to
from bimetal.formats import GROUP
from bimetal.ops.core.checks import check_float32, check_integer, merged_strides
from bimetal.ops.core.plans import Plan
from bimetal.ops.gemm.launch import Strides, gemm_launcher
from bimetal.ops.gemm.problem import (
    COEFFICIENTS,
    MAX_ROW_BYTES,
    SCALAR,
    Operands,
    Options,
    Problem,
    describe,
    reaches_ups,
)


def plan_gemm(operands: Operands, options: Options) -> Plan[Tensor]:
    """The plan takes the fields of `Operands`, and needs none after the last that is given here."""
    plan = _plan_for(describe(operands, options), operands, options)
    numbers = [(index, name) for index, name in enumerate(Operands._fields) if _is_given_number(operands, name)]

    def checking_numbers(*given: Any) -> Tensor:
        for index, name in numbers:
            if name == "a_zero_point":
                check_integer(name, given[index], -128, 127)
            else:
                check_float32(name, given[index])
        return plan(*given)

    return checking_numbers if numbers else plan


def _is_given_number(operands: Operands, name: str) -> bool:
    value = getattr(operands, name)
    return name != "sources" and isinstance(value, Real) and value != Operands._field_defaults.get(name)


def plan_converted(convert: Callable[[Operands], Operands], operands: Operands, options: Options) -> Plan[Tensor]:
    """For operands that each call must convert. Operands that are alike must convert to ones that are alike."""
    plan = plan_gemm(convert(operands), options)
    return lambda *given: plan(*convert(Operands(*given)))


def _plan_for(problem: Problem, operands: Operands, options: Options) -> Plan[Tensor]:
    if 0 in problem.out_shape:
        return functools.partial(_output, problem)
    if problem.shape.k == 0:
        return plan_converted(functools.partial(_with_sums_of_zeros, problem), operands, options)
    if problem.gpu is None:
        return functools.partial(_run_on_cpu, problem)
    strides = {name: _usable_strides(name, problem, getattr(operands, name)) for name in problem.sizes}
    if not (awkward := [name for name, found in strides.items() if found is None]):
        return gemm_launcher(
            problem, problem.gpu, operands, {name: found for name, found in strides.items() if found}
        ).run
    plan = plan_converted(functools.partial(_repacked, awkward), operands, options)
    return functools.partial(_copying_out, plan) if "out" in awkward else plan


def _usable_strides(name: str, problem: Problem, tensor: Tensor | None) -> Strides | None:
    """None if the kernel cannot take the tensor as it is."""
    batch, rows, cols = sizes = problem.sizes[name]
    if tensor is None:
        return (rows * cols * (batch > 1), cols * (rows > 1), 1)
    strides = merged_strides(tensor, sizes)
    if strides is None or name not in ("a", "b", "out"):
        return strides
    batch_stride, stride, col_stride = strides
    has_plain_rows = (cols == 1 or col_stride == 1) and (rows == 1 or stride >= cols)
    is_aligned = (tensor.data_ptr() | batch_stride | stride) % 16 == 0 and stride <= MAX_ROW_BYTES
    if name == "b" and problem.variant.gating and not reaches_ups(rows, stride):
        return None
    return strides if has_plain_rows and (name == "out" or is_aligned) else None


def _output(problem: Problem, *given: Any) -> Tensor:
    out = (operands := Operands(*given)).out
    return operands.a.new_empty(problem.out_shape, dtype=problem.out_dtype) if out is None else out


def _with_sums_of_zeros(problem: Problem, operands: Operands) -> Operands:
    """The epilogue still applies when K is 0."""
    a, b = (tensor.new_zeros((*tensor.shape[:-1], 16)) for tensor in operands[:2])
    operands = operands._replace(a=a, b=b)
    return operands._replace(a_scale=1.0, b_scale=1.0) if problem.variant.summation == "block" else operands


@torch.no_grad()
def _repacked(names: list[str], operands: Operands) -> Operands:
    """Copies the named tensors to dense ones, with aligned rows for `a` and `b`."""
    copies: dict[str, Any] = {}
    for name in names:
        tensor = getattr(operands, name)
        padding = -tensor.shape[-1] % 16 if name in ("a", "b") else 0
        copy = tensor.new_empty((*tensor.shape[:-1], tensor.shape[-1] + padding))[..., : tensor.shape[-1]]
        is_overwritten = name == "out" and operands.beta == 0 and not operands.is_grouped
        copies[name] = copy if is_overwritten else copy.copy_(tensor)
    return operands._replace(**copies)


@torch.no_grad()
def _copying_out(plan: Plan[Tensor], *given: Any) -> Tensor:
    return cast(Tensor, Operands(*given).out).copy_(plan(*given))


@torch.no_grad()
def _run_on_cpu(problem: Problem, *given: Any) -> Tensor:
    operands = Operands(*given)

    def shaped(name: str) -> Any:
        value = getattr(operands, name)
        if isinstance(value, Tensor):
            return value.reshape(problem.sizes[name])
        return None if value is None else torch.tensor(float(value), dtype=torch.float32, device="cpu").view(SCALAR)

    shuffle = problem.variant.shuffle_rows
    tensors = {name: shaped(name) for name in ("a", *COEFFICIENTS, *["out"] * (operands.beta != 0))}
    tensors["b"] = cpu.unshuffle(operands.b, shuffle)[None] if shuffle else shaped("b")
    if operands.bands is None:
        result = _cpu_result(problem, operands, tensors).view(problem.out_shape)
        return result if operands.out is None else operands.out.copy_(result)

    out = _output(problem, *given)
    for group, (first, end) in enumerate(itertools.pairwise([0, *operands.bands.tolist()])):
        if first < end:
            own = {
                name: each if each is None or len(each) == 1 else each[None, group] for name, each in tensors.items()
            }
            own["a"] = own["a"][:, slice(first, end) if operands.sources is None else operands.sources[first:end]]
            own["a_scale"] = own["a_scale"].expand(1, len(out), -1)[:, first:end]
            out[first:end] = _cpu_result(problem, operands, own)[0]
    return out


def _cpu_result(problem: Problem, operands: Operands, tensors: dict[str, Any]) -> Tensor:
    block = GROUP * (problem.variant.summation == "block")
    y = cpu.product(tensors["a"], tensors["b"], tensors["a_scale"], tensors["b_scale"], tensors["a_zero_point"], block)
    y *= float(operands.alpha)
    if operands.bias is not None:
        y += tensors["bias"].float().mT
    if operands.beta != 0:
        y += tensors["out"].float() * float(operands.beta)
    y = (gated if problem.variant.gating else activate)(y, problem.activation)
    return round_to(y * (1 if operands.out_scale is None else tensors["out_scale"].float()), problem.out_dtype)
