"""The torch op that stands for a function. Where a schema cannot say what the function does, they differ so:

- A schema has no "tensor or number", so a number goes in the `_value` twin of a tensor argument that is None.
- Tensors are positional. A default that is a dtype or a sequence is None.
- An optional `out` makes a second op, `<name>_out`, which takes it first, and has no `out_dtype`.
- An op may not return an argument. One that only writes returns nothing, and a result that is an argument is empty.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from bimetal.ops.core.checks import check_same_device
from bimetal.ops.core.generate import generate, listed
from bimetal.ops.core.plans import takes
from bimetal.ops.core.refusals import refusal

_library = torch.library.Library("bimetal", "DEF")


def _define(name: str, parameters: Sequence[Parameter], result: object, writes: Collection[str], **options: Any) -> Any:
    def prototype() -> None: ...

    prototype.__signature__ = inspect.Signature(parameters, return_annotation=result)  # type: ignore[attr-defined]
    _library.define(torch.library.infer_schema(prototype, op_name=name, mutates_args=writes), **options)
    return getattr(torch.ops.bimetal, name).default


def define_composite(function: Callable[..., Any], **types: object) -> None:
    """For a function that is made of other ops, which is all that tracing sees. `types` narrow its annotations."""
    signature = inspect.signature(function)
    parameters = [
        each.replace(annotation=types.get(each.name, each.annotation)) for each in signature.parameters.values()
    ]
    _define(function.__name__, parameters, signature.return_annotation, ())
    _library.impl(function.__name__, function, "CompositeImplicitAutograd")


def _schema_parameters(parameters: Sequence[Parameter]) -> list[Parameter]:
    positional, keywords, twins = [], [], []
    for each in parameters:
        number = next((kind for kind in (float, int) if takes(each, Tensor) and takes(each, kind)), None)
        if number:
            twins.append(Parameter(f"{each.name}_value", each.KEYWORD_ONLY, default=None, annotation=number | None))
            each = each.replace(annotation=Tensor | None)
        elif isinstance(each.default, torch.dtype | tuple):
            each = each.replace(annotation=each.annotation | None, default=None)
        if takes(each, Tensor) or each.kind is not each.KEYWORD_ONLY:
            positional.append(each.replace(kind=each.POSITIONAL_OR_KEYWORD))
        else:
            keywords.append(each)
    twins = twins if keywords else [twin.replace(kind=twin.POSITIONAL_OR_KEYWORD) for twin in twins]
    return [*positional, *keywords, *twins]


def _faking(fake: Callable[..., Any] | None, /, **given: Any) -> Any:
    """torch takes this way if any one tensor is on the meta device, and a real `out` would then be left unwritten."""
    first, *others = ((name, value) for name, value in given.items() if isinstance(value, Tensor))
    for name, tensor in others:
        check_same_device(name, tensor, *first)
    return fake and fake(**given)


def _local(name: str, value: Any) -> Any:
    """The ops have no rules for sharding, but a DTensor that every rank holds whole is just a tensor."""
    if not (placements := getattr(value, "placements", None) if isinstance(value, Tensor) else None):
        return value
    if not all(placement.is_replicate() for placement in placements):
        raise refusal(ValueError, name, f" is a DTensor in {placements}; pass its to_local() or full_tensor()")
    return value.to_local()


def define_op(
    name: str,
    declared: Sequence[Parameter],
    result: object,
    function: Callable[..., Any],
    fake: Callable[..., Any] | None,
    writes: Sequence[str],
    echoes: str | None,
) -> Callable[..., Any]:
    """Defines `torch.ops.bimetal.<name>`, which runs `function`. Returns a function that makes any call by that op."""
    names, parameters = [each.name for each in declared], _schema_parameters(declared)
    defaults = {each.name: each.default for each in declared if each.default not in (each.empty, None)}
    twins = {each.name.removesuffix("_value"): each.name for each in parameters if each.name not in names}

    def register(name: str, parameters: list[Parameter], fake: Callable[..., Any] | None, writes: Sequence[str]) -> Any:
        values = {each.name: each.name for each in parameters if each.name in names}
        emptied = [each.name for each in parameters if each.default is None and each.name in defaults]
        instead_of_none = {name: f"defaults[{name!r}]" for name in emptied} | twins
        values |= {name: f"{other} if {name} is None else {name}" for name, other in instead_of_none.items()}
        body = f"result = function({listed(f'{name}={value}' for name, value in values.items())})"
        if echoes:  # a copy would cost a launch
            body += f"; return result if {echoes} is None else (*result[:-1], {echoes}.new_empty(0))"
        elif fake:
            body += "; return result"
        op = _define(name, parameters, fake and result, writes, tags=torch.Tag.pt2_compliant_tag)
        implementing = functools.partial(generate, name, parameters, body, defaults=defaults)
        _library.impl(name, implementing(function=function), "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # results carry no gradient
        torch.library.register_fake(op, implementing(function=functools.partial(_faking, fake)), lib=_library)
        return op

    out_op = None
    if any(each.name == "out" and each.default is None for each in declared):
        out = Parameter("out", Parameter.POSITIONAL_OR_KEYWORD, annotation=Tensor)
        parameters = [each for each in parameters if each.name != "out"]
        others = [each for each in parameters if each.name != "out_dtype"]
        out_op = register(f"{name}_out", [out, *others], None, writes)
        writes = [written for written in writes if written != "out"]
    op = register(name, parameters, fake, writes)

    def dispatch(*arguments: Any) -> Any:
        given = {name: _local(name, value) for name, value in zip(names, arguments, strict=True)}
        for tensor, twin in twins.items():
            if not isinstance(given[tensor], Tensor):
                given[tensor], given[twin] = None, given[tensor]
        if out_op is not None and (out := given.pop("out")) is not None:
            given.pop("out_dtype", None)
            out_op(out, **given)
            return out
        result = op(**given)
        if echoes is not None and given[echoes] is not None:
            return *result[:-1], given[echoes]
        return given[writes[0]] if fake is None else result

    return dispatch
