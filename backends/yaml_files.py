"""The one reader of yaml files. It is strict where a mistake would pass in silence, and says where a fault is."""

import contextlib
import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

_MAX_BYTES = 16 << 20
_MAX_DEPTH = 32
_MAX_NODES = 1_000_000  # with aliases expanded
_NODE_CHARACTERS = 64  # longer text counts as several nodes
_BaseLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class FileError(ValueError):
    """A file cannot be used. The message names it, the line where there is one, and the cause."""


class Section(dict[Any, Any]):
    """A yaml mapping that remembers where it stands."""

    place: str  # path:line

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts this mapping's place on a ValueError."""
        try:
            yield
        except FileError:
            raise
        except ValueError as error:
            raise FileError(f"{self.place}: {error}") from None


def read_yaml(path: Path, version: int) -> Section:
    """The file's top mapping, which must say that it has this version of its format."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise FileError(f"{path}: larger than {_MAX_BYTES >> 20} MiB")
        document = parse_yaml(_decode(data), str(path))
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from None
    except UnicodeError as error:
        raise FileError(f"{path}: not yaml: {error}") from None
    if not isinstance(document, Section):
        raise FileError(f"{path}:1: expected a mapping that starts with 'version: {version}'")
    if (found := whole_number(document.get("version"))) != version or found is True:
        raise FileError(f"{document.place}: version is {found!r}; this release reads version {version}")
    return document


def parse_yaml(text: str, origin: str) -> Any:
    """`origin` names the text in errors."""
    try:
        _check_size(text, origin)
        return _construct(text, origin)
    except yaml.MarkedYAMLError as error:
        line = text.splitlines()[error.problem_mark.line :][:1] if error.problem_mark else []
        hint = "; indent with spaces, not tabs" if line and re.match(r" *\t", line[0]) else ""
        cause = ": ".join(filter(None, (error.context, error.problem)))
        raise FileError(f"{_place(origin, error.problem_mark)}: {cause}{hint}") from None
    except FileError:
        raise
    except Exception as error:  # a tag on the wrong kind of value, such as `!!bool 7`, can raise nearly anything
        raise FileError(f"{origin}: not yaml: {error}") from None


def _place(origin: str, mark: Any) -> str:
    return f"{origin}:{mark.line + 1 if mark else 1}"


def _decode(data: bytes) -> str:
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        text = data.decode("utf-16")
    else:
        text = data.decode("utf-8-sig", errors="replace")  # other encodings differ only in comments
    # yaml forbids tabs as indentation, but a file that indents with nothing else can mean only one thing.
    if not re.search(r"^ +[^\s#]", text, re.MULTILINE):
        text = re.sub(r"^\t+", lambda tabs: "  " * len(tabs[0]), text, flags=re.MULTILINE)
    return text


def _check_size(text: str, origin: str) -> None:
    """Counts what the aliases would expand to, without expanding them."""
    total = 0
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _BaseLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_nodes.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, total))
            sizes[event.anchor] = _MAX_NODES  # an alias inside its own anchor has no end
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = 1 + len(event.value) // _NODE_CHARACTERS
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent | yaml.ScalarEvent) else 1
        if total > _MAX_NODES or len(open_nodes) > _MAX_DEPTH:
            raise FileError(f"{_place(origin, event.start_mark)}: too large or too deep, once aliases are expanded")


def _construct(text: str, origin: str) -> Any:
    class Loader(_BaseLoader):  # type: ignore[misc]
        pass

    def construct_section(loader: Any, node: yaml.MappingNode) -> Section:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise FileError(f"{_place(origin, key.start_mark)}: the key {key.value!r} appears twice")
                seen.add(key.value)
        section = Section(loader.construct_mapping(node, deep=True))
        section.place = _place(origin, node.start_mark)
        return section

    Loader.add_constructor("tag:yaml.org,2002:map", construct_section)
    # yaml 1.1 would read 0128 as text and 064 as octal; whole_number() reads both as people mean them.
    Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: whole_number(node.value.replace("_", "")))
    return yaml.load(text, Loader)


def whole_number(value: Any) -> Any:
    """People and spreadsheets write 128 as "128" and as 128.0 too. Anything else is left for the caller to refuse."""
    if isinstance(value, str) and re.fullmatch(r"\s*(-?[0-9]{1,19}|0x[0-9a-fA-F]{1,16})\s*", value):
        return int(value, 16 if "x" in value else 10)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def check_keys(mapping: Mapping[Any, Any], known: Collection[str], required: Collection[str] = ()) -> None:
    for key in mapping:
        if key not in known:
            close = difflib.get_close_matches(str(key), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(known)}"
            raise ValueError(f"unknown key {key!r}; {hint}")
    if missing := [key for key in required if key not in mapping]:
        raise ValueError(f"missing {', '.join(missing)}")


def sections(parent: Section, key: str) -> list[Section]:
    """The list of mappings under `key`, which may be absent or empty."""
    items = [] if parent.get(key) is None else parent[key]
    if not isinstance(items, list) or not all(isinstance(item, Section) for item in items):
        raise FileError(f"{parent.place}: {key} must be a list of mappings")
    return items
