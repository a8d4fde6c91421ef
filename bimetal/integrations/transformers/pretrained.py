"""from_pretrained."""

import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bimetal.checkpoints.files import Shards, Source, read_json, require_transformers
from bimetal.checkpoints.methods import MODELOPT_FILE, method_of
from bimetal.checkpoints.naming import conversions_of
from bimetal.checkpoints.plan import Plan, check_nothing_is_missing, check_something_is_asked
from bimetal.checkpoints.replacing import CONFIG
from bimetal.formats import FLOAT_TYPES
from bimetal.nn.choosing import checked_skip
from bimetal.nn.fusion.fuse import fuse_
from bimetal.nn.scheme import Scheme
from bimetal.ops.core.checks import check_dtype, check_flag


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    scheme: Scheme | str | None = None,
    skip: Sequence[str] | None = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    fuse: bool = True,
    fast_accum: bool = False,
) -> Any:
    """A transformers model with 8-bit layers, in eval mode. Weights go to `device` one at a time.

    Args:
        name_or_path: A folder, or a model's name on the Hugging Face hub.
        scheme: For a checkpoint in floats: its layers, but for the head and routers, are quantized as they are read.
            For one in FP8, `"int8"` quantizes it anew.
        skip: Names of modules to leave in float, or parts of names.
        dtype: Of the activations and all other weights. By default the checkpoint's.
        revision: A branch, tag or commit on the hub.
        attn_implementation: As in transformers.
        fuse: Whether to call `fuse_` on it.
        fast_accum: As for `gemm`, in every layer.
    """
    require_transformers("from_pretrained")
    from bimetal.integrations.transformers.skeleton import OnSkeleton

    wanted, skip, place = None if scheme is None else Scheme.of(scheme), checked_skip(skip), torch.device(device)
    check_flag("fuse", fuse)
    check_flag("fast_accum", fast_accum)
    if dtype is not None:
        check_dtype("dtype", dtype, FLOAT_TYPES)
    source = Source(name_or_path, revision)
    fields = read_json(config_path := source.require(CONFIG))
    with _naming(config_path):
        method = None if (stored := _take_stored_config(fields, source)) is None else method_of(stored)
        check_something_is_asked(method, wanted)
        config, kind = config_and_class(fields)
    shards, hidden = Shards(source.shards()), ExitStack()
    rest, plans = dict[str, Tensor](), list[Plan]()

    def take_our_layers(model: Any) -> None:
        """transformers sees neither their stored tensors nor their places, and loads the rest."""
        plans.append(plan := Plan(model, shards, conversions_of(model), method, wanted, skip, fast_accum))
        rest.update({name: shards.read(name) for name in plan.rest})
        hidden.enter_context(model.register_state_dict_post_hook(lambda _, state, *__: plan.hide(state)))

    with _naming_settings(config_path, fields), _naming(source.name), hidden:
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=rest,
            dtype=dtype or (config.dtype if config.dtype in FLOAT_TYPES else torch.bfloat16),
            attn_implementation=attn_implementation,
            quantization_config=OnSkeleton(take_our_layers),
            use_kernels=False,
            output_loading_info=True,
        )
        check_nothing_is_missing(report["missing_keys"])
        hidden.close()
        rest.clear()
        for target in plans[0].routes:
            for name, tensor in plans[0].load(target, place).items():
                owner, _, part = name.rpartition(".")
                model.get_submodule(owner).load_state_dict({part: tensor}, strict=False, assign=True)
    if unused := report["unexpected_keys"]:
        warnings.warn(f"the model has no place for {len(unused)} stored tensors, such as {min(unused)}", stacklevel=2)

    model.name_or_path = model.config.name_or_path = source.name
    if model.can_generate() and (path := source.find("generation_config.json")):
        model.generation_config = type(model.generation_config).from_dict(read_json(path))
    model.to(place).requires_grad_(False)
    return fuse_(model) if fuse else model


@contextmanager
def _naming(place: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error.__cause__


@contextmanager
def _naming_settings(path: Path, fields: dict[str, Any]) -> Iterator[None]:
    """transformers looks up an activation or a kind of RoPE only as it builds the model."""
    try:
        yield
    except KeyError as error:
        if setting := re.search(rf'"(\w+)": {re.escape(json.dumps(str(error.args[0])))}', json.dumps(fields)):
            raise ValueError(f"{path}: {setting[1]} is {error}; it must be one that transformers has") from error
        raise


def _take_stored_config(fields: dict[str, Any], source: Source) -> object:
    """Removes it from `fields`, so that transformers does not act on it."""
    owners = [owner for owner in (fields, fields.get("text_config")) if isinstance(owner, dict)]
    found = [owner.pop(key, None) for owner in owners for key in ("quantization_config", "compression_config")]
    return next(filter(None, found), None) or ((path := source.find(MODELOPT_FILE)) and read_json(path))


def config_and_class(fields: dict[str, Any]) -> tuple[Any, Any]:
    import transformers

    if not isinstance(kind := fields.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"model_type is {kind!r}; it must be one that transformers {transformers.__version__} has")
    with tempfile.TemporaryDirectory() as folder:  # AutoConfig applies its fixes for old configs only to a file
        Path(folder, CONFIG).write_text(json.dumps(fields))
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # its validators' errors have no common base
            raise ValueError(f"transformers refuses it: {error}") from error
    named = getattr(transformers, str((config.architectures or [""])[0]), None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return config, named
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"architectures is {config.architectures}; it must name a class that transformers has")
    return config, transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
