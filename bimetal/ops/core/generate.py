"""Writes the few functions that every call passes through, as `dataclasses` writes methods.

Code that names each of an op's arguments is quicker than a loop over them, and an eager call has only microseconds.
"""

import functools
import inspect
from collections.abc import Iterable
from types import CodeType
from typing import Any


@functools.cache
def _compiled(source: str) -> CodeType:
    return compile(source, "<string>", "exec")  # vLLM tries to read a file of any other name


def generate(name: str, parameters: Iterable[inspect.Parameter], body: str, **scope: object) -> Any:
    """`def name(parameters): body`, with `scope` as its globals."""
    parameters = list(parameters)
    bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters])
    exec(_compiled(f"def {name}{bare}: {body}"), scope)
    function: Any = scope[name]
    optional = [each for each in parameters if each.default is not each.empty]
    function.__defaults__ = tuple(each.default for each in optional if each.kind is not each.KEYWORD_ONLY)
    function.__kwdefaults__ = {each.name: each.default for each in optional if each.kind is each.KEYWORD_ONLY}
    return function


def listed(expressions: Iterable[str]) -> str:
    """As a call's arguments, or a tuple's items."""
    return "".join(f"{expression}, " for expression in expressions)
