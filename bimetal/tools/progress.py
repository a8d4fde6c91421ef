"""A progress bar that is silent unless stderr is a terminal."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

_Item = TypeVar("_Item")


def progress(items: Sequence[_Item], label: str) -> Iterable[_Item]:
    return tqdm(items, label, disable=None, leave=False)


def say(text: str) -> None:
    """Prints above the bars, and at once, so that a run that is killed has lost nothing."""
    with tqdm.external_write_mode():
        print(text, flush=True)
