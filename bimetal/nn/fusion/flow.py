"""Where each value in a forward method can go, on every path through it.

Assignments and branches are followed. Whatever any other statement mentions is taken to escape.
"""

import ast
import functools
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from bimetal.nn.fusion.source import definition, with_body

_DESCRIPTIONS = ("shape", "dtype", "device", "ndim", "size", "dim")  # what a `Quantized` answers as a tensor would
_REFLECTION = {"locals", "vars", "eval", "exec"}
_OWN_SCOPES = (ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)
_NOT_IN_ORDER = (ast.BoolOp, ast.Compare, ast.Dict)  # or not every operand is evaluated

Slot = int | str  # an operand's position or keyword


class Use(NamedTuple):
    by: "Value | None"  # None if it escapes
    slot: Slot
    time: int


@dataclass(eq=False)
class Value:
    node: ast.AST | None = None  # what computes it; an `If` or `IfExp` gives one of its operands
    operands: dict[Slot, "Value"] = field(default_factory=dict)
    block: object = None  # values of one block are computed together or not at all
    time: int = 0
    uses: list[Use] = field(default_factory=list)
    is_described: bool = False  # its shape or the like is asked for, which is not among its uses

    def all_uses(self) -> Iterator[Use]:
        """Those beyond the end of a branch too."""
        for use in self.uses:
            yield from use.by.all_uses() if use.by and isinstance(use.by.node, ast.If | ast.IfExp) else [use]

    def only_user(self) -> "Value | None":
        """If that is computed whenever this is."""
        user = self.uses[0].by if len(self.uses) == 1 and not self.is_described else None
        return user if user and user.block is self.block else None


class Flow:
    def __init__(self, function: FunctionType, tree: ast.FunctionDef) -> None:
        self.positional = [each.arg for each in (*tree.args.posonlyargs, *tree.args.args)]
        self.self_name = self.positional.pop(0)
        self.calls: list[Value] = []  # in order
        self.write_times: list[int] = []  # of whatever may change a tensor in place
        self._clock, self._block = itertools.count(), object()
        self._captured, self._names = function.__code__.co_cellvars, dict[str, Value]()
        self.parameters = {name: Value() for name in (*self.positional, *(each.arg for each in tree.args.kwonlyargs))}
        for name, value in self.parameters.items():
            self._bind(name, value)
        self._run(tree.body)

    def child_called(self, value: Value | None) -> str | None:
        """`name`, if the value is `self.name(...)`."""
        match value and value.node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=owner), attr=name)) if owner == self.self_name:
                return name
        return None

    def _new(self, node: ast.AST, operands: dict[Slot, Value]) -> Value:
        value = Value(node, operands, self._block, next(self._clock))
        for slot, operand in operands.items():
            operand.uses.append(Use(value, slot, value.time))
        return value

    def _escape(self, value: Value) -> None:
        value.uses.append(Use(None, 0, next(self._clock)))

    def _bind(self, name: str, value: Value) -> None:
        if name in self._captured:  # an inner function may read it or replace it at any time
            self._escape(value)
        else:
            self._names[name] = value

    def _give_up_on(self, node: ast.AST) -> None:
        self.write_times.append(next(self._clock))
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and part.id in self._names:
                self._escape(self._names[part.id])
        for part in ast.walk(node):
            if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load):
                self._names[part.id] = Value()

    def _run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign(targets=targets, value=expression):
                    value = self._evaluate(expression)
                    for target in targets:
                        self._assign(target, value)
                case ast.AnnAssign(target=target, value=ast.expr() as expression):
                    self._assign(target, self._evaluate(expression))
                case ast.AugAssign(target=target, value=expression):
                    self._escape(self._evaluate(expression))
                    self._give_up_on(target)
                case ast.Return() | ast.Expr() | ast.Assert() | ast.Raise():
                    for part in ast.iter_child_nodes(statement):
                        self._escape(self._apart(part) if isinstance(statement, ast.Assert) else self._evaluate(part))
                case ast.If():
                    self._branch(statement)
                case _:
                    self._give_up_on(statement)

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._bind(target.id, value)
        elif isinstance(target, ast.Tuple):
            for index, part in enumerate(target.elts):
                self._assign(part, self._new(target, {index: value}))
        else:
            self._escape(value)
            self._give_up_on(target)

    def _branch(self, statement: ast.If) -> None:
        self._escape(self._evaluate(statement.test))
        before, block, ends = self._names, self._block, []
        for arm in (statement.body, statement.orelse):
            self._names, self._block = dict(before), object()
            self._run(arm)
            ends.append(self._names)
        self._names, self._block = {}, block
        for name in ends[0] | ends[1]:
            first, second = (end.get(name, Value()) for end in ends)
            self._names[name] = first if first is second else self._new(statement, {0: first, 1: second})

    def _apart(self, node: ast.AST) -> Value:
        block, self._block = self._block, object()
        value, self._block = self._evaluate(node), block
        return value

    def _evaluate(self, node: ast.AST) -> Value:
        match node:
            case ast.Name(id=name):
                return self._names.get(name, Value(node))
            case ast.Attribute(value=owner, attr=name) if name in _DESCRIPTIONS:
                self._evaluate(owner).is_described = True
                return Value()
            case ast.IfExp():
                self._escape(self._evaluate(node.test))
                return self._new(node, {0: self._apart(node.body), 1: self._apart(node.orelse)})
            case ast.Call():
                return self._call(node)
        if isinstance(node, _OWN_SCOPES):
            self._give_up_on(node)
            return Value()
        evaluate = self._apart if isinstance(node, _NOT_IN_ORDER) else self._evaluate
        parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
        return self._new(node, dict(enumerate(map(evaluate, parts))))

    def _call(self, node: ast.Call) -> Value:
        operands: dict[Slot, Value] = {"()": self._evaluate(node.func)}
        operands |= {index: self._evaluate(argument) for index, argument in enumerate(node.args)}
        operands |= {each.arg or f"**{index}": self._evaluate(each.value) for index, each in enumerate(node.keywords)}
        self.calls.append(call := self._new(node, operands))
        if getattr(node.func, "attr", "").endswith("_") or operands.keys() & {"out", "inplace"}:
            self.write_times.append(call.time)
        return call


@functools.cache
def flow_of(decorated: Any) -> Flow | None:
    """Of the function inside its decorators. None if that cannot be read, or replaced."""
    if with_body(decorated, function := inspect.unwrap(decorated)) is None:
        return None
    if not isinstance(function, FunctionType) or (tree := definition(function)) is None:
        return None
    parameters = [*tree.args.posonlyargs, *tree.args.args]
    if not parameters or _REFLECTION.intersection(function.__code__.co_names):
        return None
    for node in ast.walk(tree):
        replaces_self = (
            isinstance(node, ast.Name) and node.id == parameters[0].arg and not isinstance(node.ctx, ast.Load)
        )
        if replaces_self or isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom):
            return None
    return Flow(function, tree)
