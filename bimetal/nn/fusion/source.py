"""A forward method's syntax tree, and the same method with some of its expressions replaced."""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

# A call or a product, and its new text. There `_0` and `_1` are its operands, and `_owner` is whose method it calls.
Edits = tuple[tuple[ast.expr, str], ...]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _compiled(module: ast.Module, like: CodeType) -> CodeType | None:
    """The whole file is compiled, and never run, so that the function keeps its closure and its private names."""
    everything = _nested(compile(module, like.co_filename, "exec", dont_inherit=True))
    return next(
        (code for code in everything if (code.co_name, code.co_firstlineno) == (like.co_name, like.co_firstlineno)),
        None,
    )


def _parse(function: FunctionType) -> ast.Module:
    return ast.parse("".join(linecache.getlines(function.__code__.co_filename, function.__globals__)))


@functools.cache
def definition(function: FunctionType) -> ast.FunctionDef | None:
    """None unless there is source that compiles to the very code that runs."""
    try:
        module, code = _parse(function), function.__code__
        if _compiled(module, code) != code:
            return None
    except SyntaxError:
        return None
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first_line == code.co_firstlineno:
                return node
    return None


def _operands(node: ast.expr) -> dict[str, ast.expr]:
    if isinstance(node, ast.BinOp):
        return {"_0": node.left, "_1": node.right}
    assert isinstance(node, ast.Call)
    return {"_0": node.args[0], "_owner": getattr(node.func, "value", node.func)}


def _span(node: ast.AST) -> object:
    return isinstance(node, ast.expr) and (
        type(node),
        node.lineno,
        node.col_offset,
        node.end_lineno,
        node.end_col_offset,
    )


class _Editor(ast.NodeTransformer):
    def __init__(self, edits: Edits) -> None:
        self._texts = {_span(node): text for node, text in edits}

    def visit(self, node: ast.AST) -> ast.AST:
        node = self.generic_visit(node)
        if not isinstance(node, ast.expr) or (text := self._texts.get(_span(node))) is None:
            return node
        new = ast.parse(text, mode="eval")
        for part in ast.walk(new):
            ast.copy_location(part, node)  # so that a traceback shows the model's own line
        return _Substituter(_operands(node)).visit(new).body  # type: ignore[no-any-return]


class _Substituter(ast.NodeTransformer):
    def __init__(self, by_name: dict[str, ast.expr]) -> None:
        self._by_name = by_name

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self._by_name.get(node.id, node)


def _rebuilt(function: FunctionType, code: CodeType, cells: Iterable[CellType]) -> FunctionType:
    new = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(cells))
    new.__kwdefaults__ = function.__kwdefaults__
    return new


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # it is empty
        return False


def with_body(function: Any, body: Callable[..., Any]) -> Any:
    """The same decorators around another function. None unless each is a closure over what it wraps."""
    if (inner := getattr(function, "__wrapped__", None)) is None:
        return body
    cells = getattr(function, "__closure__", None) or ()
    if not any(_holds(cell, inner) for cell in cells) or (new := with_body(inner, body)) is None:
        return None
    return _rebuilt(function, function.__code__, (CellType(new) if _holds(cell, inner) else cell for cell in cells))


def edited(decorated: Any, edits: Edits) -> Any:
    """`edits` are of nodes of the `definition` of the function inside its decorators."""
    function = inspect.unwrap(decorated)
    module = _Editor(edits).visit(_parse(function))
    assert isinstance(module, ast.Module)
    code = _compiled(module, function.__code__)
    assert code is not None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return with_body(decorated, _rebuilt(function, code, (cells[name] for name in code.co_freevars)))
