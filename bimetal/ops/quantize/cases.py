"""What `bimetal check` runs of the quantizers."""

import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from bimetal.backends.kernel_args import dtype_name
from bimetal.backends.targets import Target
from bimetal.formats import FLOAT_TYPES, GATES, GRANULARITIES
from bimetal.ops.core.cases import STEP, Case, Inputs, check_cases, dequantized
from bimetal.ops.quantize.fused import gated_quantize, rms_norm_quantize
from bimetal.ops.quantize.scaled import quantize, quantize_asymmetric
from bimetal.ops.quantize.zero_point import quantize_with_zero_point


def _matrices(inputs: Inputs) -> list[Tensor]:
    """Of each type, with rows that are whole groups, only aligned, and neither."""
    return [inputs.normal(131, cols, dtype=dtype) for dtype in FLOAT_TYPES for cols in (256, 264, 133)]


def _symmetric(dtype: torch.dtype, granularity: str, inputs: Inputs) -> list[Tensor]:
    return [result for x in _matrices(inputs) for result in quantize(x, dtype, granularity)]


def _asymmetric(inputs: Inputs) -> list[Tensor]:
    xs = _matrices(inputs)
    results = [result for x in xs for result in quantize_asymmetric(x)]
    return [*results, quantize_with_zero_point(xs[0], results[1][0], results[2][0])]


def _normalized(dtype: torch.dtype, granularity: str, inputs: Inputs) -> list[Tensor]:
    results = []
    for x in (*_matrices(inputs), *(inputs.normal(3, 10248, dtype=kind) for kind in FLOAT_TYPES)):
        residual, weight = x.flip(0), inputs.normal(x.shape[1], dtype=x.dtype).sign()
        results += [*dequantized(*rms_norm_quantize(x, weight, 1e-5, dtype, granularity, residual=residual)), residual]
    return results


def _gated(dtype: torch.dtype, granularity: str, inputs: Inputs) -> list[Tensor]:
    """Rows that are short, unaligned, and long. Their values are kept close together, so that a step is small."""
    xs = [2 + inputs.normal(3, 2 * cols, dtype=kind).tanh() for kind in FLOAT_TYPES for cols in (264, 133, 4104, 16392)]
    pairs = zip(xs, itertools.cycle(GATES))
    return [result for x, gate in pairs for result in dequantized(*gated_quantize(x, gate, dtype, granularity))]


_FUSED = {"rms_norm_quantize": _normalized, "gated_quantize": _gated}


@check_cases
def _cases(target: Target) -> Iterator[Case]:
    for dtype in dict.fromkeys((torch.int8, torch.float8_e4m3fn, *target.fp8_types)):
        for granularity in GRANULARITIES:
            run = functools.partial(_symmetric, dtype, granularity)
            yield Case("quantize", f"{dtype_name(dtype)} by {granularity}", run)
        for (group, fused), granularity in itertools.product(_FUSED.items(), ("token", "group")):
            yield Case(
                group, f"{dtype_name(dtype)} by {granularity}", functools.partial(fused, dtype, granularity), STEP
            )
    yield Case("quantize", "asymmetric", _asymmetric)
