"""The disk cache of compiled code. It takes no locks: an entry appears by rename, and carries its own checksum."""

import hashlib
import logging
import os
import tempfile
from pathlib import Path

from ..files import replace_file

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    if chosen := os.environ.get("BIMETAL_CACHE_DIR"):
        return Path(chosen).expanduser()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "bimetal"
    except RuntimeError:  # a container's user may have no home
        return Path(tempfile.gettempdir()) / f"bimetal-{os.geteuid()}"


def cache_key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _check_private(path: Path, status: os.stat_result) -> None:
    """Entries are run as they are, so nothing that someone else could have written is used."""
    if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
        raise PermissionError(f"{path} belongs to, or can be written by, another user")


def _entries() -> Path:
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = cache_folder() / "v1"
    folder.mkdir(mode=0o700, exist_ok=True)
    _check_private(folder, folder.stat())
    return folder


def _checksum(key: str, image: bytes) -> bytes:
    return hashlib.sha256(key.encode() + image).digest()


def read(key: str) -> bytes | None:
    try:
        with (path := _entries() / key).open("rb") as file:
            _check_private(path, os.fstat(file.fileno()))  # the folder may have been swapped since its own check
            entry = file.read()
    except OSError:
        return None
    image = entry[_CHECKSUM_BYTES:]
    return image if entry[:_CHECKSUM_BYTES] == _checksum(key, image) else None


def write(key: str, image: bytes) -> None:
    """A failure costs only another compile, so it is logged and not raised."""
    try:
        replace_file(_entries() / key, _checksum(key, image) + image, mode=0o600)
    except OSError as error:
        _log.warning("A kernel was not cached (%s). Set BIMETAL_CACHE_DIR to a folder that you can write to.", error)
