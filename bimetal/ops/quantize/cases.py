"""What `bimetal check` runs of the quantizers."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from bimetal.backends.kernel_args import dtype_name
from bimetal.backends.targets import Target
from bimetal.formats import FLOAT_TYPES, GRANULARITIES
from bimetal.ops.core.cases import Case, Inputs, check_cases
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


@check_cases
def _cases(target: Target) -> Iterator[Case]:
    for dtype in dict.fromkeys((torch.int8, torch.float8_e4m3fn, *target.fp8_types)):
        for granularity in GRANULARITIES:
            run = functools.partial(_symmetric, dtype, granularity)
            yield Case("quantize", f"{dtype_name(dtype)} by {granularity}", run)
    yield Case("quantize", "asymmetric", _asymmetric)
