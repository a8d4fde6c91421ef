"""The kernel source that ships in the package."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path

# Not resolved: in a checkout this file is reached through a link, and both ends have hip/ and cuda/ beside it.
PACKAGE_ROOT = Path(__file__).parents[2]


@functools.cache
def source_files() -> Mapping[str, str]:
    """The text of each file, by the name that `#include` gives it."""
    paths = (path for folder in ("hip", "cuda") for path in sorted((PACKAGE_ROOT / folder).rglob("*")))
    return {
        path.relative_to(PACKAGE_ROOT).as_posix(): path.read_text(encoding="utf-8")
        for path in paths
        if path.suffix in (".hip", ".h", ".cuh")
    }


def headers_of(source: str, vendor: str) -> dict[str, str]:
    """The package's files that `source` includes, directly or not, when it is compiled for this vendor."""
    foreign = "cuda/" if vendor == "amd" else "/amd/"
    headers: dict[str, str] = {}
    unread = [source]
    while unread:
        for name in re.findall(r'#\s*include "(.+)"', unread.pop()):
            if name in source_files() and name not in headers and foreign not in name:
                headers[name] = source_files()[name]
                unread.append(headers[name])
    return headers
