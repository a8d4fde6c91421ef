"""The disk cache: whatever happens to it, a call starts and is right."""

import errno
import hashlib
import os
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from bimetal.backends.jit import cache
from bimetal.backends.jit.compiler import compile_source
from bimetal.backends.jit.sources import source_files
from bimetal.backends.targets import find_target

SOURCE = 'extern "C" __global__ void fill(int* x) { x[threadIdx.x] = 7; }'
TARGET = find_target("sm_80")


class CountingCompiler:
    """Its output is new each time, so a result shows which compile it came from."""

    def __init__(self, version="1"):
        self.version, self.outputs = version, []

    def compile(self, *_):
        self.outputs.append(os.urandom(5000))
        return self.outputs[-1]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BIMETAL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compile_twice():
    """Returns how many compiles that took. Each result must be a compiler's."""
    compiler = CountingCompiler()
    images = [compile_source(SOURCE, TARGET, compiler=compiler) for _ in range(2)]
    assert images == [compiler.outputs[0], compiler.outputs[-1]]
    return len(compiler.outputs)


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_everything_that_changes_the_code_changes_the_key(monkeypatch):
    compiler = CountingCompiler()
    first = compile_source(SOURCE, TARGET, compiler=compiler)
    assert compile_source(SOURCE, TARGET, compiler=compiler) == first
    others = [
        compile_source(SOURCE + " ", TARGET, compiler=compiler),
        compile_source(SOURCE, find_target("sm_89"), compiler=compiler),
        compile_source(SOURCE, TARGET, ["-DX"], compiler),
        compile_source(SOURCE, TARGET, compiler=CountingCompiler("2")),
    ]
    monkeypatch.setitem(
        source_files(), "hip/core/basics.h", source_files()["hip/core/basics.h"] + "\n"
    )  # included indirectly
    others.append(compile_source(SOURCE, TARGET, compiler=compiler))
    assert len({first, *others}) == 6


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:20], lambda data: data[:-1], lambda data: data[:99] + bytes(len(data) - 99)],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    compile_twice()
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert compile_twice() == 1
    assert entries(folder) == [entry]


def test_an_entry_under_another_name_is_not_used(folder):
    cache.write("first", b"code")
    (entry,) = entries(folder)
    entry.rename(entry.with_name("second"))
    assert cache.read("second") is None


def run_python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


PRELUDE = f"""
import hashlib, os, pathlib, resource, signal
from bimetal.backends.jit.compiler import compile_source, find_compiler
from bimetal.backends.targets import find_target
compile = lambda: compile_source({SOURCE!r}, find_target("sm_80"))
die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("plant", "ending", "leftovers"),
    [
        ("find_compiler('sm_80')._output = die", signal.SIGKILL, 0),
        ("pathlib.Path.replace = die", signal.SIGKILL, 1),
        (
            "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
            "resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))",
            signal.SIGXFSZ,
            1,
        ),
    ],
    ids=["compiling", "renaming", "writing"],
)
def test_a_process_killed_half_way_leaves_nothing_in_the_way(folder, plant, ending, leftovers):
    assert run_python(f"{PRELUDE}{plant}\ncompile()").returncode == -ending
    assert len(entries(folder)) == leftovers
    image = compile_source(SOURCE, TARGET)
    assert image.startswith(b"\x7fELF")
    (entry,) = (path for path in entries(folder) if not path.name.startswith("draft"))
    assert cache.read(entry.name) == image


def test_16_processes_on_one_empty_cache(folder):
    program = """
gate, opener = os.pipe()
for _ in range(16):
    if os.fork() == 0:
        os.close(opener)
        os.read(gate, 1)
        os.write(1, f"{hashlib.sha256(compile()).hexdigest()} {hashlib.sha256(compile()).hexdigest()} ".encode())
        os._exit(0)
os.close(opener)
assert [os.wait()[1] for _ in range(16)] == [0] * 16
"""
    run = run_python(PRELUDE + program)
    assert (run.returncode, "not cached" in run.stderr) == (0, False), run.stderr
    (entry,) = entries(folder)
    assert run.stdout.split() == [hashlib.sha256(cache.read(entry.name)).hexdigest()] * 32


def test_a_full_disk(folder):
    run = run_python(f"{PRELUDE}resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))\nprint(compile()[1:4])")
    assert run.stdout == "b'ELF'\n"
    assert "A kernel was not cached" in run.stderr
    assert entries(folder) == []


def test_a_read_only_folder_still_serves_what_it_holds(folder, monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    cache.write("old", b"code")
    monkeypatch.setattr(os, "open", refuse)  # permission bits would not stop root
    assert compile_twice() == 2
    assert "Read-only file system). Set BIMETAL_CACHE_DIR" in caplog.text
    assert cache.read("old") == b"code"


def test_a_folder_that_cannot_be_made(folder, caplog):
    folder.write_text("a file")
    assert compile_twice() == 2
    assert str(folder) in caplog.text


def test_it_is_private_whatever_the_umask(folder):
    umask = os.umask(0)
    try:
        compile_twice()
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))] == [0o700, 0o700, 0o600]


@pytest.mark.parametrize("exposed", ["folder", "entry", "owner"])
def test_what_another_user_could_have_written_is_never_run(folder, monkeypatch, exposed):
    cache.write("key", b"code")
    (entry,) = entries(folder)
    assert cache.read("key") == b"code"
    if exposed == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    else:
        (entry if exposed == "entry" else entry.parent).chmod(0o777)
    assert cache.read("key") is None


def test_where_it_is(monkeypatch, tmp_path):
    monkeypatch.delenv("BIMETAL_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_folder() == tmp_path / "bimetal"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.cache_folder() == tmp_path / ".cache" / "bimetal"
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)  # a container's user that has no account
    assert cache.cache_folder().parent == Path(tempfile.gettempdir())
