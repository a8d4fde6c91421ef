"""One module's forward, read with its children at hand: which call is which layer, and where a result goes."""

import ast
import functools
import inspect
from typing import Any, NamedTuple

import torch

from bimetal.backends.torch_internals import has_hooks, has_hooks_on_keywords
from bimetal.nn.fusion import probes
from bimetal.nn.fusion.flow import Flow, Slot, Value, flow_of
from bimetal.nn.fusion.watch import HookTest, runs_its_forward, unfused_class
from bimetal.nn.linear import Linear

_HALVINGS = (".chunk(2, dim=-1)", ".chunk(2, -1)")


class Place(NamedTuple):
    owner: torch.nn.Module
    name: str
    is_hooked: HookTest = has_hooks  # in a way that matters there

    @property
    def member(self) -> Any:
        return getattr(self.owner, self.name)


class Halves(NamedTuple):
    split: Value
    first: Value
    second: Value


def takes_one_argument(call: Value) -> bool:
    return call.operands.keys() == {"()", 0} and not isinstance(call.operands[0].node, ast.Starred)


def halves_of(value: Value) -> Halves | None:
    """If all that happens to it is `first, second = value.chunk(2, -1)`."""
    if not ((method := value.only_user()) and (split := method.only_user()) and isinstance(split.node, ast.Call)):
        return None
    targets = [use.by for use in split.uses if use.by and isinstance(use.by.node, ast.Tuple)]
    is_unpacked = len(split.uses) == 2 and [use.slot for use in split.uses] == [0, 1] and len(targets) == 2
    return Halves(split, *targets) if is_unpacked and ast.unparse(split.node).endswith(_HALVINGS) else None


class Reading(NamedTuple):
    module: torch.nn.Module
    flow: Flow

    @classmethod
    def of(cls, module: torch.nn.Module) -> "Reading | None":
        flow = flow_of(unfused_class(module).forward)
        return cls(module, flow) if flow and "forward" not in vars(module) else None

    def place(self, call: Value) -> Place:
        return Place(self.module, str(self.flow.child_called(call)))

    def child(self, call: Value | None, is_hooked: HookTest = has_hooks) -> torch.nn.Module | None:
        child = dict(self.module.named_children()).get(self.flow.child_called(call) or "")
        return child if child is not None and runs_its_forward(child, is_hooked) else None

    def layer(self, call: Value | None) -> Linear | None:
        child = self.child(call)
        return child if type(child) is Linear and call and takes_one_argument(call) else None

    def activation(self, call: Value) -> str | None:
        """Its name, if it is one that the gated ops have, on one argument and any constant keywords."""
        if not isinstance(node := call.node, ast.Call) or len(node.args) != 1:
            return None
        keywords = {
            each.arg: each.value.value for each in node.keywords if each.arg and isinstance(each.value, ast.Constant)
        }
        if len(keywords) < len(node.keywords) or not callable(function := self._callee(call, node.func)):
            return None
        return probes.activation_of(functools.partial(function, **keywords) if keywords else function)

    def _callee(self, call: Value, expression: ast.expr) -> object:
        if name := self.flow.child_called(call):
            return self.child(call) or vars(self.module).get(name)
        forward, (root, *path) = inspect.unwrap(unfused_class(self.module).forward), ast.unparse(expression).split(".")
        is_local = root in (*forward.__code__.co_varnames, *forward.__code__.co_cellvars, *forward.__code__.co_freevars)
        found = None if is_local else forward.__globals__.get(root)
        for part in path:
            found = getattr(found, part, None)
        return found

    def consumers(self, value: Value) -> list[Place] | None:
        """The layers that a value goes to, and the modules that pass it on to them. None if it can go anywhere else."""
        places = []
        for call, slot, _ in value.all_uses():
            if call is None:
                return None
            if self.layer(call) and slot == 0:
                places.append(self.place(call))
            elif further := self._consumers_inside(call, slot):
                places += further
            else:
                return None
        return places

    def _consumers_inside(self, call: Value, slot: Slot) -> list[Place] | None:
        # transformers leaves hooks on attention modules, but gives those their input by keyword.
        is_hooked = has_hooks_on_keywords if isinstance(slot, str) else has_hooks
        if (
            (child := self.child(call, is_hooked)) is None
            or isinstance(child, Linear)
            or not (inner := Reading.of(child))
        ):
            return None
        if any(isinstance(operand.node, ast.Starred) for operand in call.operands.values()):
            return None
        name = slot if isinstance(slot, str) else dict(enumerate(inner.flow.positional)).get(slot)
        if name not in inner.flow.parameters or not probes.passes_on(child, unfused_class(child).forward, slot):
            return None
        further = inner.consumers(inner.flow.parameters[name])
        return further and [self.place(call)._replace(is_hooked=is_hooked), *further]
