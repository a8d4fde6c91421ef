"""From a gemm call to the plan that runs it: on a GPU as it is, on a GPU after repacking, or on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bimetal.backends.cpu import gemm as cpu
from bimetal.ops.core.checks import merged_strides
from bimetal.ops.core.in_place import guarding_writes
from bimetal.ops.core.op import find_plan, keep_plan
from bimetal.ops.gemm.launch import GemmLaunch, Strides
from bimetal.ops.gemm.problem import MAX_ROW_BYTES, SCALAR, Operands, Options, Problem, describe

Plan = Callable[[Operands], Tensor]


def run_gemm(operands: Operands, options: Options) -> Tensor:
    """Both may be plain tuples, which are quicker to make."""
    a, b, _, _, _, zero_point, _, out, alpha, beta = operands
    try:
        alignments = a.data_ptr() & 15, b.data_ptr() & 15, out is None or out.data_ptr() & 15
        layout = getattr(b, "shuffled_layout", None)
        key = (a.shape, b.numel(), a.get_device(), alignments, layout, alpha == 1, beta == 0, options)
        plan: Plan | None = find_plan(key, operands)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        describe(Operands(*operands), Options(*options))  # says which argument is not what it should be
        raise
    if type(zero_point) is int and not -128 <= zero_point <= 127:
        raise ValueError(f"a_zero_point is {zero_point}; it must be from -128 to 127")
    if plan is None:
        plan = keep_plan(key, operands, make_plan(Operands(*operands), Options(*options)))
    return plan(operands)


def make_plan(operands: Operands, options: Options) -> Plan:
    problem = describe(operands, options)
    plan = _plan_for(problem, operands, options)
    return plan if operands.out is None else guarding_writes(plan, operands._asdict(), ["out"])


def _plan_for(problem: Problem, operands: Operands, options: Options) -> Plan:
    if 0 in problem.out_shape:
        return functools.partial(_output, problem)
    if problem.shape.k == 0:
        return functools.partial(_run_empty_sums, problem, options)
    if problem.gpu is None:
        return functools.partial(_run_on_cpu, problem)
    strides = {name: _usable_strides(name, problem, getattr(operands, name)) for name in problem.sizes}
    if awkward := [name for name, found in strides.items() if found is None]:
        return functools.partial(_run_repacked, awkward, options)
    return GemmLaunch(problem, problem.gpu, operands, {name: found for name, found in strides.items() if found})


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
    return strides if has_plain_rows and (name == "out" or is_aligned) else None


def _output(problem: Problem, operands: Operands) -> Tensor:
    a, out = operands[0], operands[7]
    return a.new_empty(problem.out_shape, dtype=problem.out_dtype) if out is None else out


def _run_empty_sums(problem: Problem, options: Options, operands: Operands) -> Tensor:
    """The epilogue still applies when K is 0, so this runs it on sums of zeros."""
    a, b = (tensor.new_zeros((*tensor.shape[:-1], 16)) for tensor in operands[:2])
    operands = Operands(*operands)._replace(a=a, b=b)
    if problem.variant.summation == "block":
        operands = operands._replace(a_scale=1.0, b_scale=1.0)
    return run_gemm(operands, options)


@torch.no_grad()
def _run_repacked(names: list[str], options: Options, operands: Operands) -> Tensor:
    """Copies the named tensors to dense ones, with aligned rows for `a` and `b`."""
    operands = Operands(*operands)
    copies: dict[str, Any] = {}
    for name in names:
        tensor = getattr(operands, name)
        padding = -tensor.shape[-1] % 16 if name in ("a", "b") else 0
        copy = tensor.new_empty((*tensor.shape[:-1], tensor.shape[-1] + padding))[..., : tensor.shape[-1]]
        copies[name] = copy if name == "out" and operands.beta == 0 else copy.copy_(tensor)
    result = run_gemm(operands._replace(**copies), options)
    return operands.out.copy_(result) if operands.out is not None and "out" in copies else result


@torch.no_grad()
def _run_on_cpu(problem: Problem, operands: Operands) -> Tensor:
    operands = Operands(*operands)

    def shaped(name: str) -> Any:
        value = getattr(operands, name)
        if isinstance(value, Tensor):
            return value.reshape(problem.sizes[name])
        return None if value is None else torch.tensor(float(value), dtype=torch.float32, device="cpu").view(SCALAR)

    shuffle = problem.variant.shuffle_rows
    result = cpu.gemm(
        shaped("a"),
        cpu.unshuffle(operands.b, shuffle)[None] if shuffle else shaped("b"),
        shaped("a_scale"),
        shaped("b_scale"),
        block_scales=problem.variant.summation == "block",
        a_zero_point=shaped("a_zero_point"),
        alpha=float(operands.alpha),
        bias=shaped("bias"),
        beta=float(operands.beta),
        previous=shaped("out") if operands.beta != 0 else None,
        activation=problem.activation,
        out_scale=shaped("out_scale"),
        out_dtype=problem.out_dtype,
    ).view(problem.out_shape)
    return result if operands.out is None else operands.out.copy_(result)
