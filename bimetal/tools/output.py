"""What the tools print: Markdown tables that also line up in a terminal, and bars that show only in one."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")


def progress(items: Sequence[_Item], label: str) -> Iterable[_Item]:
    return tqdm(items, label, disable=None, leave=False)


def say(text: str) -> None:
    """Prints above the bars, and at once, so that a run that is killed has lost nothing."""
    with tqdm.external_write_mode():
        print(text, flush=True)


def number(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None else format(value, form)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """The first `text_columns` are set to the left, and the rest to the right."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(2, *map(len, column)) for column in zip(*cells, strict=True)]
    rule = ["-" * width if i < text_columns else "-" * (width - 1) + ":" for i, width in enumerate(widths)]

    def line(row: list[str]) -> str:
        padded = (cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [cells[0], rule, *cells[1:]]))


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
