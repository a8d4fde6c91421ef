"""Argument checks. Each error names the argument, what was given and what is needed."""

import math
from collections.abc import Collection, Sequence
from numbers import Real

import torch
from torch import Tensor
from torch.compiler import is_compiling

from bimetal.backends.gpu import MAX_LAUNCH_THREADS, Gpu
from bimetal.ops.core.refusals import one_of, refusal, shape_error

MAX_EXTENT = 2**31 - 2**16  # kernels count rows and columns in 32 bits, and may step a little past the end
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


def check_dtype(name: str, dtype: object, allowed: Collection[torch.dtype], of: str = "") -> None:
    if dtype not in allowed:
        raise refusal(TypeError, name, f"{of} is {one_of([dtype])}; it must be {one_of(allowed)}")


def check_same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise refusal(ValueError, name, f" is on {tensor.device}; it must be on {other.device}, as ", other_name, " is")


def check_tensor(
    name: str, value: object, dtypes: Collection[torch.dtype], beside: tuple[str, Tensor] | None = None
) -> Tensor:
    """`beside` names the tensor whose device it must share."""
    if not isinstance(value, Tensor):
        raise refusal(TypeError, name, f" is {type(value).__name__}; it must be a tensor")
    if value.layout != torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else str(value.layout)
        raise refusal(TypeError, name, f" is a {kind} tensor; it must be an ordinary, strided one")
    check_dtype(name, value.dtype, dtypes, "'s dtype")
    if beside:
        check_same_device(name, value, *beside)
    if not is_compiling() and value.is_neg():  # such as z.conj().imag, whose memory holds the opposite sign
        raise refusal(
            ValueError, name, " is a lazily negated view; it must be an ordinary tensor, as resolve_neg() gives"
        )
    if any(type(size) is int and size > MAX_EXTENT for size in value.shape):
        raise shape_error(name, value, f"at most {MAX_EXTENT} in each dimension")
    return value


def check_number(name: str, value: object, needed: str = "a number") -> None:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise refusal(TypeError, name, f" is {type(value).__name__}; it must be {needed}")


def check_float32(name: str, value: float) -> None:
    """Kernels take a number in float32."""
    if 0 < abs(value) <= 2**-150 or _FLOAT32_OVERFLOW <= abs(value) < math.inf:
        raise refusal(ValueError, name, f" is {value}; it must be within float32's range, from 1e-45 to 3.4e38")


def check_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if value not in choices:
        raise refusal(ValueError, name, f" is {value!r}; it must be {one_of(map(repr, choices))}")


def check_flag(name: str, value: object) -> None:
    if value not in (True, False, None):
        raise refusal(TypeError, name, f" is {value!r}; it must be True or False")


def check_integer(name: str, value: object, least: int, most: int | None = None) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise refusal(TypeError, name, f" is {type(value).__name__}; it must be an integer")
    if value < least or (most is not None and value > most):
        needed = f"at least {least}" if most is None else f"from {least} to {most}"
        raise refusal(ValueError, name, f" is {value}; it must be {needed}")


def check_launch_size(name: str, shape: Sequence[int], threads: int, items: int = 0) -> None:
    """`items` of work are counted in 32 bits, however few blocks share them."""
    if threads > MAX_LAUNCH_THREADS or items > MAX_EXTENT:
        raise refusal(ValueError, name, f" has shape {list(shape)}, too large for one launch; split it")


def check_fp8_kind(name: str, dtype: torch.dtype, gpu: Gpu | None) -> None:
    if gpu and dtype == torch.float8_e4m3fnuz and dtype not in gpu.target.fp8_types:
        advice = f"which only gfx942 and the CPU take; on {gpu.target.name} use float8_e4m3fn"
        raise refusal(TypeError, name, f" is float8_e4m3fnuz, {advice}")


def merged_strides(tensor: Tensor, sizes: Sequence[int]) -> tuple[int, ...] | None:
    """The strides of `tensor.view(sizes)`, or None if there is no such view. A size of 1 gets stride 0."""
    try:
        return tuple(stride * (size != 1) for size, stride in zip(sizes, tensor.view(sizes).stride(), strict=True))
    except RuntimeError:
        return None
