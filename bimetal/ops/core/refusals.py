"""Errors that name arguments as the caller knows them, even in a call that is made of other ops."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from bimetal.backends.kernel_args import dtype_name

_Result = TypeVar("_Result")


def refusal(kind: type[Exception], *parts: str) -> Exception:
    """An error whose text is `parts`, joined. The name of an argument is a part of its own."""
    error: Any = kind("".join(parts))
    error.parts = parts
    return error  # type: ignore[no-any-return]


def one_of(options: Iterable[object]) -> str:
    names = [dtype_name(option) if isinstance(option, torch.dtype) else str(option) for option in options]
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} or {last}" if others else last


def shape_error(name: str, tensor: torch.Tensor, *needed: str) -> Exception:
    return refusal(ValueError, name, f" has shape {list(tensor.shape)}; it must be ", *needed)


def calling(names: dict[str, str], op: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
    """`names` has the caller's name for each of `op`'s arguments."""
    try:
        return op(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        if not (parts := getattr(error, "parts", None)):
            raise
        raise refusal(type(error), *[names.get(part, part) for part in parts]) from None
