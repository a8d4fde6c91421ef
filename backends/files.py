"""Writing a file so that a reader, or an interrupt, finds either all of its old contents or all of its new."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path

from filelock import BaseFileLock, FileLock


def replace_file(path: Path, data: bytes, mode: int = 0o666, validate: Callable[[Path], object] | None = None) -> None:
    """`validate` is given the draft, and keeps it from replacing `path` by raising."""
    draft = path.with_name(f"draft-{secrets.token_hex(8)}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        if validate:
            validate(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def save_file(path: Path, data: bytes, validate: Callable[[Path], object] | None = None) -> None:
    """For a path that the user chose: its folder is made, and a link stays a link."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, data, validate=validate)


def writers_lock(path: Path) -> BaseFileLock:
    """For reading, changing and replacing `path` while other processes may do the same. Readers need none."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))
