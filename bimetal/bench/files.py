"""Writing a file so that an interrupt leaves either its old text or its new."""

import os
from collections.abc import Callable
from pathlib import Path


def replace_text(path: Path, text: str, validate: Callable[[Path], object] | None = None) -> None:
    path = path.resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        draft.write_text(text, encoding="utf-8")
        if validate:
            validate(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
