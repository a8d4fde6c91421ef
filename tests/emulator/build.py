"""Builds the stand-in library on first use, into a cache folder that parallel test workers share."""

import contextlib
import fcntl
import functools
import hashlib
import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLANG = "clang-22"
OBJDUMP = "llvm-objdump-22"
SOURCES = Path(__file__).parent
CACHE = Path(os.environ.get("BIMETAL_EMULATOR_CACHE", Path(__file__).parents[2] / ".build" / "emulator"))

# Contraction would change what the interpreted arithmetic rounds.
FLAGS = [
    *("-std=c++20", "-O2", "-march=native", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wno-c99-designator"),
    *("-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing", f'-DOBJDUMP="{OBJDUMP}"'),
]


def run(*command: str | Path, stdin: str = "") -> bytes:
    """The command's output; its error output if it fails."""
    result = subprocess.run(command, input=stdin.encode(), capture_output=True, check=False)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stderr.decode()}")
    return result.stdout


@contextlib.contextmanager
def locked(name: str) -> Iterator[Path]:
    """A folder in the cache, which no other process is working in."""
    folder = CACHE / name
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


@functools.cache
def library_path() -> Path:
    """The stand-in ``libamdhip64.so``."""
    # The predefined macros name the compiler's version and the CPU features that -march=native found.
    digest = hashlib.sha256(run(CLANG, *FLAGS, "-x", "c++", "-dM", "-E", "-") + " ".join(FLAGS).encode())
    for source in sorted([*SOURCES.glob("*/*.cpp"), *SOURCES.glob("*/*.h")]):
        digest.update(source.read_bytes())
    with locked(digest.hexdigest()[:16]) as folder:
        library = folder / "libamdhip64.so"
        if not library.exists():
            _build(library)
    return library


def _build(library: Path) -> None:
    def compile_one(source: Path) -> Path:
        output = library.with_name(f"{source.stem}.o")
        run(CLANG, *FLAGS, "-I", SOURCES, "-c", source, "-o", output)
        return output

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, sorted(SOURCES.glob("*/*.cpp"))))
    partial = library.with_suffix(".partial")
    run(CLANG, "--driver-mode=g++", "-shared", *objects, "-o", partial)
    partial.rename(library)
    for path in objects:
        path.unlink()
