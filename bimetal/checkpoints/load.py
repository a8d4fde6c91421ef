"""from_pretrained."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from bimetal.checkpoints import weights
from bimetal.checkpoints.compressed_tensors import CompressedTensors, unsupported
from bimetal.checkpoints.files import Source, StoredTensors, read_json
from bimetal.checkpoints.fp8 import Fp8
from bimetal.checkpoints.replacing import CONFIG
from bimetal.checkpoints.skeleton import build_skeleton, names_in_model, require_transformers
from bimetal.formats import FLOAT_TYPES
from bimetal.nn.fusion.fuse import fuse_
from bimetal.nn.scheme import Scheme
from bimetal.ops.core.checks import check_choice, check_dtype, check_flag

_Method = CompressedTensors | Fp8 | Scheme  # a Scheme for a checkpoint that is still to be quantized
_METHODS: dict[str, type[CompressedTensors | Fp8]] = {"compressed-tensors": CompressedTensors, "fp8": Fp8}


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    scheme: Scheme | str | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    fuse: bool = True,
    fast_accum: bool = False,
) -> Any:
    """A transformers model with 8-bit layers, in eval mode. Tensors go to `device` one at a time.

    Args:
        name_or_path: A folder, or a model's name on the Hugging Face hub.
        scheme: For a checkpoint that is not quantized: its layers, but for the head, are quantized as they are read.
        dtype: Of the activations and all other weights. By default the checkpoint's.
        revision: A branch, tag or commit on the hub.
        attn_implementation: As in transformers.
        fuse: Whether to call `fuse_` on it.
        fast_accum: As for `gemm`, in every layer.
    """
    require_transformers("from_pretrained")
    scheme, device = None if scheme is None else Scheme.of(scheme), torch.device(device)
    check_flag("fuse", fuse)
    check_flag("fast_accum", fast_accum)
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_TYPES)
    source = Source(name_or_path, revision)
    config_path = source.require(CONFIG)
    fields = read_json(config_path)
    with _naming(config_path):
        method = _take_method(fields, scheme)
        model = build_skeleton(fields, dtype, attn_implementation)
    model.name_or_path = model.config.name_or_path = source.name

    with ExitStack() as files:
        tensors = StoredTensors(source.shards(), files)
        with _naming(source.name):
            weights.check_no_quantized_experts(tensors)
            tensors.rename(names_in_model(model, tensors.unread))
            make_layer = weights.quantize_layer if isinstance(method, Scheme) else weights.read_layer
            for name, layer_scheme in _choose_schemes(model, tensors, method, device).items():
                layer = make_layer(tensors, name, model.get_submodule(name), layer_scheme, device)
                layer.fast_accum = fast_accum
                model.set_submodule(name, layer)
            weights.read_the_rest(tensors, model, device)
            weights.check_leftovers(tensors, model)

    if model.can_generate() and (path := source.find("generation_config.json")):
        model.generation_config = type(model.generation_config).from_dict(read_json(path))
    model.to(device).eval()
    return fuse_(model) if fuse else model


@contextmanager
def _naming(place: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error.__cause__


def _take_method(fields: dict[str, Any], scheme: Scheme | None) -> _Method:
    """Removes the quantization config from `fields`, so that transformers does not act on it."""
    owners = [owner for owner in (fields, fields.get("text_config")) if isinstance(owner, dict)]
    found = [owner.pop(key, None) for owner in owners for key in ("quantization_config", "compression_config")]
    config = next(filter(None, found), None)
    if config is None:
        if scheme is None:
            raise ValueError("it has no quantization_config; pass scheme='int8', 'fp8' or 'fp8_block' to quantize it")
        return scheme
    if scheme is not None:
        raise ValueError("it is already quantized; scheme must be None")
    if not isinstance(config, dict):
        raise ValueError(f"quantization_config is {type(config).__name__}; it must be a JSON object")
    method = str(config.get("quant_method"))
    check_choice("quant_method", method, _METHODS)
    return _METHODS[method](config)


def _choose_schemes(model: Any, tensors: StoredTensors, method: _Method, device: torch.device) -> dict[str, Scheme]:
    schemes, head = {}, model.get_output_embeddings()
    for name, module in model.named_modules():
        is_plain = type(module) is torch.nn.Linear
        if isinstance(method, Scheme) and is_plain and module is not head:
            schemes[name] = method
        elif isinstance(method, CompressedTensors | Fp8) and isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            if (scheme := method.scheme_for(name, module, tensors)) is None:
                continue
            if not is_plain:
                raise unsupported(f"a quantized {type(module).__name__} ({name})")
            schemes[name] = scheme
    if not schemes:
        raise ValueError(f"no torch.nn.Linear of {type(model).__name__} is to be quantized; at least one must be")
    for scheme in set(schemes.values()):
        scheme.check_runs_on(device)
    return schemes
