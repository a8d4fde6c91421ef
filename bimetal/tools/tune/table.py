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
from bimetal.tools.tune.trials import Task, Timing, Trial

_SMALLEST_TILE_M = 16


class TunedTable:
    """New rows go above the old, and so take precedence. A comment marks each shape as done, with a row or not."""

    def __init__(self, path: Path, target: Target) -> None:
        self._path, self._target = path, target
        self._done: set[Task] = set()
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
        marks = rf"# tuned (\w+) (\d+)x(\d+)x(\d+)(?: in (\d+) groups)? on {target.processors} processors"
        for mode, *sizes, groups in re.findall(marks, text):
            self._done.add(Task(mode, Shape(*map(int, [*sizes, groups or 1])), "grouped" if groups else "dense"))
        # A row that has lost its comment counts too, since a second with the same conditions would be an error.
        for row in table.rows:
            m, n, k, batch, processors = ((allowed.start, allowed.stop - 1) for allowed in row.ranges)
            if n[0] == n[1] and k[0] == k[1] and batch[0] == batch[1] and processors == (target.processors,) * 2:
                self._done |= {Task(mode, Shape(m[1], n[0], k[0], batch[0]), row.schedule) for mode in row.modes}
        return text

    def _save(self) -> None:
        save_file(self._path, (self._above + self._below).encode(), validate=read_table)

    def has(self, task: Task) -> bool:
        return task in self._done

    def _least_m(self, task: Task, counts: Iterable[int]) -> int:
        """A row reaches down to the tuned count below it. The lowest reaches to half its own, or to 1."""
        m = task.shape.m
        done = [each.shape.m for each in self._done if each._replace(shape=each.shape._replace(m=m)) == task]
        floor = 0 if m <= _SMALLEST_TILE_M else m // 2
        return 1 + max((count for count in (*counts, *done) if count < m), default=floor)

    def add(self, trial: Trial, counts: Iterable[int], with_row: bool) -> None:
        """`counts` are all the values of M that this run has for its weight."""
        with writers_lock(self._path):
            self._load()  # another run may have added to the file
            if trial.best and not self.has(trial.task):
                self._add(trial, trial.best, counts, with_row)

    def _add(self, trial: Trial, best: Timing, counts: Iterable[int], with_row: bool) -> None:
        (mode, (m, n, k, batch), schedule), processors, indent = trial.task, self._target.processors, self._indent
        times, is_grouped = f"{number(best.us)} us, untuned {number(trial.untuned.us)}", schedule == "grouped"
        shape = f"{m}x{n}x{k}" + f" in {batch} groups" * is_grouped
        self._above += f"{indent}# tuned {mode} {shape} on {processors} processors: {times}\n"
        if with_row:
            kind = f"dtype: {mode}" + ", schedule: grouped" * is_grouped
            sizes = f"m: [{self._least_m(trial.task, counts)}, {m}], n: {n}, k: {k}, batch: {batch}"
            self._above += f"{indent}- {{{kind}, {sizes}, processors: {processors},\n{indent}   tile: {best.tile}}}\n"
        self._done.add(trial.task)
        self._save()
