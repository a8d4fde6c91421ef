"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from bimetal.checkpoints.replacing import INDEX, WEIGHTS, finish_interrupted_save

_MAX_JSON_BYTES = 16 << 20


def read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MAX_JSON_BYTES + 1)
    if len(data) > _MAX_JSON_BYTES:
        raise ValueError(f"{path} is too large; it must be at most {_MAX_JSON_BYTES >> 20} MiB")
    try:
        content = json.loads(data)  # given bytes, it skips a byte order mark
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds {type(content).__name__}; it must hold a JSON object")
    return content


class Source:
    """Files on the hub are fetched as they are asked for, so a refused checkpoint costs only its config."""

    def __init__(self, name_or_path: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(name_or_path, str | os.PathLike):
            raise TypeError(f"name_or_path is {type(name_or_path).__name__}; it must be a string or a path")
        self.name, self._revision = os.fspath(name_or_path), revision
        self._folder = Path(self.name).expanduser()
        self._is_local = self._folder.is_dir()
        is_no_hub_name = not isinstance(name_or_path, str) or self.name[:1] in "./~" or self.name.count("/") > 1
        if not self._is_local and (is_no_hub_name or self._folder.exists()):
            raise FileNotFoundError(f"name_or_path is {self.name!r}; it must be a folder, or a model's name on the hub")
        if self._is_local:
            finish_interrupted_save(self._folder)

    def find(self, name: str) -> Path | None:
        if self._is_local:
            return self._folder / name if (self._folder / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name, revision=self._revision))
        except errors.EntryNotFoundError:
            return None

    def require(self, name: str, needed: str = "it is needed") -> Path:
        if (path := self.find(name)) is None:
            offline = "" if self._is_local else ", or the hub cannot be reached"
            raise FileNotFoundError(f"{self.name} has no {name}{offline}; {needed}")
        return path

    def shards(self) -> list[Path]:
        if single := self.find(WEIGHTS):
            return [single]
        index = self.require(INDEX, f"it needs that or {WEIGHTS}, since only safetensors files are read")
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict):
            raise ValueError(f"{index} has no weight_map; it needs one, from tensor names to file names")
        for name in weight_map.values():
            if not isinstance(name, str) or name in ("", ".", "..") or any(mark in name for mark in "/\\:\0"):
                raise ValueError(f"{index} names the shard {name!r}; it must be a file in the same folder")
        return [self.require(name, f"{INDEX} names it") for name in sorted(set(weight_map.values()))]


class StoredTensors:
    """Reads tensors one at a time, and keeps track of those never read. `files` closes the shards."""

    def __init__(self, paths: list[Path], files: ExitStack) -> None:
        from safetensors import SafetensorError, safe_open

        self._places: dict[str, tuple[Any, str]] = {}
        for path in paths:
            try:
                file = files.enter_context(safe_open(str(path), "pt"))
            except SafetensorError as error:
                raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
            for key in file.keys():  # noqa: SIM118
                if key in self._places:
                    raise ValueError(f"{path} holds {key}, as another shard does; it must be in only one")
                self._places[key] = file, key
        self.unread = set(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def rename(self, names: dict[str, str]) -> None:
        renamed: dict[str, tuple[Any, str]] = {}
        for name, place in self._places.items():
            if (other := renamed.setdefault(names[name], place)) is not place:
                raise ValueError(
                    f"{other[1]} and {place[1]} are both stored; only one may be, as both are {names[name]}"
                )
        self._places = renamed
        self.unread = set(self._places)

    def stored_name(self, name: str) -> str:
        return self._places[name][1] if name in self else name

    def shape(self, name: str) -> tuple[int, ...]:
        file, key = self._places[name]
        return tuple(file.get_slice(key).get_shape())

    def is_8_bit(self, name: str) -> bool:
        file, key = self._places[name]
        return file.get_slice(key).get_dtype().startswith(("I8", "U8", "F8"))  # type: ignore[no-any-return]

    def read(self, name: str) -> Tensor:
        """The result may be mapped from the file, so copy what is to be kept."""
        if name not in self:
            raise ValueError(f"the tensor {name} is missing")
        self.unread.discard(name)
        file, key = self._places[name]
        return file.get_tensor(key)  # type: ignore[no-any-return]
