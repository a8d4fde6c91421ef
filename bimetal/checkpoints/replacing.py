"""Replaces a folder's model as a whole, though it is many files among others.

The new files are written to `.saving`. Renaming that to `.saved` commits them; the old files are then deleted, and from
`.moving` the new ones take their place. Anyone can finish those steps. config.json goes first and comes last, so a
loader that knows nothing of this finds the old model, the new one, or none.
"""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from bimetal.backends.files import writers_lock

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


def _finish(folder: Path) -> None:
    if (folder / ".saved").is_dir():
        shards = folder.glob("model-?????-of-?????.safetensors")
        for old in (folder / CONFIG, folder / WEIGHTS, folder / INDEX, *shards):
            old.unlink(missing_ok=True)
        (folder / ".saved").replace(folder / ".moving")
    if (folder / ".moving").is_dir():
        for file in sorted((folder / ".moving").iterdir(), key=lambda file: file.name == CONFIG):
            file.replace(folder / file.name)
        (folder / ".moving").rmdir()


def finish_interrupted_save(folder: Path) -> None:
    if (folder / ".saved").is_dir() or (folder / ".moving").is_dir():
        with writers_lock(folder / "model"):
            _finish(folder)


@contextlib.contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write the new model in."""
    with writers_lock(folder / "model"):
        _finish(folder)
        shutil.rmtree(staging := folder / ".saving", ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            staging.replace(folder / ".saved")
            _finish(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            _finish(folder)  # after an interrupt
