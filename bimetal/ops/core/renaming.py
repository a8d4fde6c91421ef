"""Errors that name arguments as the caller knows them, for calls that are made of other ops."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_ARGUMENT = re.compile(
    r"\b(?:[ab]_scale|a_zero_point|out_scale|out_dtype)\b|\b[abx](?= is | was | has |'s)|(?<=as in )a\b"
)


def calling(names: dict[str, str], op: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
    """`names` has the caller's name for each of `op`'s arguments."""
    try:
        return op(*arguments, **keywords)
    except (TypeError, ValueError) as error:
        raise type(error)(_ARGUMENT.sub(lambda word: names.get(word[0], word[0]), str(error))) from None
