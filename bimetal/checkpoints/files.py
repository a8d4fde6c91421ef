"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import functools
import importlib.util
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bimetal.checkpoints.replacing import INDEX, WEIGHTS, finish_interrupted_save

_MAX_JSON_BYTES = 16 << 20


def require_transformers(caller: str) -> None:
    if not all(map(importlib.util.find_spec, ("transformers", "safetensors"))):
        raise ImportError(f"{caller} needs transformers and safetensors: pip install 'bimetal[models]'")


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


class Shards:
    """`tensors` are on the meta device. Nothing stays mapped, since its pages would count as the process's memory."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.tensors, self._readers = dict[str, Tensor](), dict[str, Callable[[], Tensor]]()
        for path in map(Path, paths):
            for name, tensor, read in _contents(path):
                if name in self.tensors:
                    raise ValueError(f"{path} holds {name}, as another shard does; it must be in only one")
                self.tensors[name], self._readers[name] = tensor.to("meta"), read

    def read(self, name: str) -> Tensor:
        return self._readers[name]()


def _contents(path: Path) -> Iterator[tuple[str, Tensor, Callable[[], Tensor]]]:
    from safetensors import SafetensorError, safe_open
    from transformers.modeling_utils import load_state_dict

    if path.suffix != ".safetensors":
        yield from ((name, tensor, tensor.clone) for name, tensor in load_state_dict(str(path)).items())
        return
    try:
        mapped: Any = safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
    with path.open("rb") as file:
        header, start = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
    for name in mapped.keys():  # noqa: SIM118
        like = mapped.get_tensor(name).to("meta")
        yield name, like, functools.partial(_read, path, start + header[name]["data_offsets"][0], like)


def _read(path: Path, start: int, like: Tensor) -> Tensor:
    tensor = torch.empty_like(like, device="cpu")
    with path.open("rb") as file:
        file.seek(start)
        file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
    return tensor
