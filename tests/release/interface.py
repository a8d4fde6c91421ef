"""What a program can be written against, as JSON. It runs on any release."""

import argparse
import contextlib
import enum
import importlib
import inspect
from unittest import mock

import torch

from bimetal import cli

MODULES = ("bimetal", "bimetal.nn", "bimetal.compat.aiter", "bimetal.compat.vllm")


def _parameters(function):
    def default(value):
        return None if value is inspect.Parameter.empty else "a function" if inspect.isfunction(value) else repr(value)

    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind is each.KEYWORD_ONLY, default(each.default)] for each in parameters]


def _members(path, value):
    """Each name's parameters, or None if it cannot be called."""
    if isinstance(value, enum.EnumMeta):
        yield from ((f"{path}.{each.name}={each.value}", None) for each in value)
    elif isinstance(value, type):
        yield path, _parameters(value.__init__)
        for name in (name for name in vars(value) if not name.startswith("_")):
            yield from _members(f"{path}.{name}", getattr(value, name))
    else:
        yield path, _parameters(value) if inspect.isroutine(value) else None


def names():
    modules = map(importlib.import_module, MODULES)
    exported = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    returned = inspect.getmodule(exported["bimetal.Module"])
    exported |= {name: getattr(returned, name) for name in ("Function", "Global")}
    return dict(member for path, value in exported.items() for member in _members(path, value))


def schemas():
    ops = (name.removeprefix("bimetal::") for name in torch._C._dispatch_get_all_op_names() if "bimetal::" in name)
    return {name: str(getattr(torch.ops.bimetal, name).default._schema) for name in sorted(ops)}


def flags():
    found = {}
    for command in cli.COMMANDS:
        stopped = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
        with stopped as parse, contextlib.suppress(SystemExit):
            cli.main([command])
        for action in parse.call_args[0][0]._actions[-1].choices[command]._actions:
            for flag in action.option_strings or [action.dest]:
                choices = list(action.choices or ())
                found[f"{command} {flag}"] = {"nargs": action.nargs, "required": action.required, "choices": choices}
    return found
