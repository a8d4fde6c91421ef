"""The yaml file that `tune` writes. It is edited as text, so that an existing file keeps its rows and comments."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path

from bimetal.backends.files import save_file, writers_lock
from bimetal.backends.targets import Target
from bimetal.tiles.config import Shape
from bimetal.tiles.tables import VERSION, read_table
from bimetal.tools.output import number
from bimetal.tools.tune.trials import Timing, Trial

_SMALLEST_TILE_M = 16


class TunedTable:
    """New rows go above the old, and so take precedence. A comment marks each shape as done, with a row or not."""

    def __init__(self, path: Path, target: Target) -> None:
        self._path, self._target = path, target
        self._done: set[tuple[str, Shape]] = set()
        with writers_lock(path):
            self._load()
            self._save()  # a bad path should fail before any time is spent

    def _load(self) -> None:
        path, target = self._path, self._target
        text = self._read() if path.exists() else f"version: {VERSION}\narch: {target.name}\n"
        if not re.search(r"^rows *:", text, re.MULTILINE):
            text += "rows:\n"
        if not (key := re.search(r"^rows *:(?: *\[ *\])?( +#.*)? *\n", text, re.MULTILINE)):
            raise ValueError(f"{path} has its rows in brackets; to be added to, they must be lines that start with '-'")
        self._above, self._below = f"{text[: key.start()]}rows:{key[1] or ''}\n", text[key.end() :]
        first_row = re.match(r"(?:[ \t]*(?:#.*)?\n)*([ \t]*)-\s", self._below)
        self._indent = first_row[1] if first_row else "  "

    def _read(self) -> str:
        table, target = read_table(self._path), self._target
        if not any(fnmatch.fnmatch(target.name, name) for name in table.architectures):
            raise ValueError(f"{self._path} is for {', '.join(table.architectures)}, but this GPU is {target.name}")
        text = self._path.read_text(encoding="utf-8-sig").rstrip("\n") + "\n"
        for mode, *sizes in re.findall(rf"# tuned (\w+) (\d+)x(\d+)x(\d+) on {target.processors} processors", text):
            self._done.add((mode, Shape(*map(int, sizes))))
        # A row that has lost its comment counts too, since a second with the same conditions would be an error.
        for row in table.rows:
            m, n, k, batch, processors = ((allowed.start, allowed.stop - 1) for allowed in row.ranges)
            if n[0] == n[1] and k[0] == k[1] and batch == (1, 1) and processors == (target.processors,) * 2:
                self._done |= {(mode, Shape(m[1], n[0], k[0])) for mode in row.modes}
        return text

    def _save(self) -> None:
        save_file(self._path, (self._above + self._below).encode(), validate=read_table)

    def has(self, mode: str, shape: Shape) -> bool:
        return (mode, shape) in self._done

    def _least_m(self, trial: Trial, tokens: Iterable[int]) -> int:
        """A row reaches down to the tuned count below it. The lowest reaches to half its own, or to 1."""
        m = trial.shape.m
        done = [shape.m for mode, shape in self._done if mode == trial.mode and shape[1:] == trial.shape[1:]]
        floor = 0 if m <= _SMALLEST_TILE_M else m // 2
        return 1 + max((count for count in (*tokens, *done) if count < m), default=floor)

    def add(self, trial: Trial, tokens: Iterable[int], with_row: bool) -> None:
        """`tokens` are all the counts of this run."""
        with writers_lock(self._path):
            self._load()  # another run may have added to the file
            if trial.best and not self.has(trial.mode, trial.shape):
                self._add(trial, trial.best, tokens, with_row)

    def _add(self, trial: Trial, best: Timing, tokens: Iterable[int], with_row: bool) -> None:
        (m, n, k, _), processors, indent = trial.shape, self._target.processors, self._indent
        times = f"{number(best.us)} us, untuned {number(trial.untuned.us)}"
        self._above += f"{indent}# tuned {trial.mode} {m}x{n}x{k} on {processors} processors: {times}\n"
        if with_row:
            conditions = f"m: [{self._least_m(trial, tokens)}, {m}], n: {n}, k: {k}, batch: 1, processors: {processors}"
            self._above += f"{indent}- {{dtype: {trial.mode}, {conditions},\n{indent}   tile: {best.tile}}}\n"
        self._done.add((trial.mode, trial.shape))
        self._save()
