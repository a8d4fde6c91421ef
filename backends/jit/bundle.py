"""Bundles: folders of prebuilt code objects, with a manifest that says what each is and what it was built from."""

import functools
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import yaml

from ..amd.hsaco import read_code_object
from ..elf import CUDA, Elf
from ..errors import BackendError
from ..files import replace_file, writers_lock
from ..targets import Target, nvidia_name
from ..yaml_files import FileError, check_keys, read_yaml, sections

VERSION = 1
MANIFEST = "manifest.yaml"

# A file's path is made of these fields, so the patterns also keep it inside the bundle.
_DIGEST = "[0-9a-f]{64}"
_PATTERNS = {"arch": "(sm_|gfx)[0-9a-z]{1,8}", "kernel": "[a-z0-9_]{1,64}", "source": _DIGEST, "sha256": _DIGEST}


class Entry(NamedTuple):
    arch: str
    kernel: str
    macros: str
    source: str  # a digest of all the text that was compiled
    sha256: str  # of the object
    compiler: str

    @property
    def key(self) -> tuple[str, str, str]:
        return self.arch, self.kernel, self.macros

    @property
    def file(self) -> str:
        """Named by its contents, so that a rebuild that stops half way leaves the old bundle whole."""
        return f"{self.arch}/{self.kernel}-{self.sha256[:16]}.{'hsaco' if self.arch.startswith('gfx') else 'cubin'}"


class Bundle:
    def __init__(self, folder: Path, entries: Iterable[Entry] = ()) -> None:
        self.folder, self.entries = folder, {entry.key: entry for entry in entries}
        self._added: dict[tuple[str, str, str], Entry] = {}

    @classmethod
    def read(cls, folder: Path) -> "Bundle":
        document, bundle = read_yaml(folder / MANIFEST, VERSION), cls(folder)
        with document.blamed():
            check_keys(document, ("version", "objects"), ("objects",))
        for section in sections(document, "objects"):
            with section.blamed():
                check_keys(section, Entry._fields, Entry._fields)
                for name, value in section.items():
                    if not isinstance(value, str) or not re.fullmatch(_PATTERNS.get(name, ".*"), value):
                        raise ValueError(f"{name} is {value!r}; it must be text matching {_PATTERNS.get(name, '.*')}")
                entry = Entry(**section)
                if bundle.entries.setdefault(entry.key, entry) != entry:
                    raise ValueError(f"an earlier entry gives another object for this {entry.arch} {entry.kernel}")
        return bundle

    @property
    def architectures(self) -> list[str]:
        return sorted({entry.arch for entry in self.entries.values()})

    def find(self, target: Target, kernel: str, macros: str, source: str) -> bytes | None:
        """None if the bundle has no object of this source. One that it has, and that is unfit, is an error."""
        if (entry := self.entries.get((target.name, kernel, macros))) is None or entry.source != source:
            return None
        path = self.folder / entry.file

        def unfit(fault: str) -> BackendError:
            return BackendError(f"{path} {fault}. Run `bimetal build` again, or unset BIMETAL_BUNDLE")

        try:
            image = path.read_bytes()
        except OSError as error:
            raise unfit(f"cannot be read: {error.strerror}") from None
        if hashlib.sha256(image).hexdigest() != entry.sha256:
            raise unfit("is corrupt: its SHA-256 is not the manifest's")
        if (built_for := _built_for(image, target)) != target.name:
            raise unfit(f"is for {built_for}, not {target.name}")
        return image

    def add(self, target: Target, kernel: str, macros: str, source: str, image: bytes, compiler: str) -> None:
        """Writes the object. Readers see it once the manifest is saved."""
        entry = Entry(target.name, kernel, macros, source, hashlib.sha256(image).hexdigest(), compiler)
        self._write(entry.file, image)
        self.entries[entry.key] = self._added[entry.key] = entry

    def save(self) -> None:
        """Lays what was added over the manifest as it is now, which another build may have changed."""
        with writers_lock(self.folder.resolve() / "manifest"):
            if (self.folder / MANIFEST).exists():
                self.entries = Bundle.read(self.folder).entries | self._added
            document = {"version": VERSION, "objects": [entry._asdict() for entry in sorted(self.entries.values())]}
            self._write(MANIFEST, yaml.safe_dump(document, sort_keys=False, width=1000).encode())
        self._added = {}

    def _write(self, name: str, data: bytes) -> None:
        """A link is replaced and not followed, since it may lead out of the bundle."""
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, data)


def _built_for(image: bytes, target: Target) -> str:
    """The architecture according to the object itself."""
    try:
        elf = Elf(image)
    except ValueError:
        # NVRTC gives PTX for a chip newer than itself, and the driver finishes that for any later one.
        return target.name if target.vendor == "nvidia" and b"\n.target sm_" in image else "no GPU"
    return nvidia_name(elf.processor) if elf.machine == CUDA else read_code_object(image).target


def chosen_bundle() -> Bundle | None:
    """The one that BIMETAL_BUNDLE names."""
    if not (name := os.environ.get("BIMETAL_BUNDLE")):
        return None
    folder = Path(name).expanduser().absolute()
    try:
        status = (folder / MANIFEST).stat()
    except OSError as error:
        raise FileError(f"BIMETAL_BUNDLE names {folder}, but its {MANIFEST} cannot be read: {error.strerror}") from None
    return _read(folder, (status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=1)
def _read(folder: Path, _manifest_identity: object) -> Bundle:
    return Bundle.read(folder)
