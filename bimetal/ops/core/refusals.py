"""Errors that name arguments as the caller knows them, even in a call that is made of other ops."""

from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def refusal(kind: type[Exception], *parts: str) -> Exception:
    """An error whose text is `parts`, joined. The name of an argument is a part of its own."""
    error: Any = kind("".join(parts))
    error.parts = parts
    return error  # type: ignore[no-any-return]


def calling(names: dict[str, str], op: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
    """`names` has the caller's name for each of `op`'s arguments."""
    try:
        return op(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        if not (parts := getattr(error, "parts", None)):
            raise
        raise refusal(type(error), *[names.get(part, part) for part in parts]) from None
