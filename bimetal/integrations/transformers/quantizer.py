"""BimetalConfig, and the quantizer that transformers runs for it."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor

if Version(transformers.__version__) < Version("5.17"):
    raise ImportError(
        f"BimetalConfig needs transformers 5.17 or later, and this is {transformers.__version__}; "
        "bimetal.from_pretrained works with it"
    )

from transformers import modeling_utils
from transformers.core_model_loading import Transpose, WeightConverter
from transformers.integrations.accelerate import get_device
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from bimetal.backends.kernel_args import dtype_name
from bimetal.checkpoints.files import Shards, Source, read_json
from bimetal.checkpoints.methods import MODELOPT_FILE, method_of
from bimetal.checkpoints.naming import renamed
from bimetal.checkpoints.places import HARMLESS
from bimetal.checkpoints.plan import Plan, check_nothing_is_missing, check_something_is_asked
from bimetal.checkpoints.sharding import keep_own_parts
from bimetal.nn.choosing import checked_skip
from bimetal.nn.fusion.fuse import fuse_
from bimetal.nn.scheme import Scheme
from bimetal.ops.core.checks import check_flag


@register_quantization_config("bimetal")
class BimetalConfig(QuantizationConfigMixin):
    """For `quantization_config` in transformers' `from_pretrained`. The arguments are as for ours."""

    def __init__(
        self,
        scheme: Scheme | str | None = None,
        skip: Sequence[str] | None = None,
        fuse: bool = True,
        fast_accum: bool = False,
    ) -> None:
        if scheme is not None:
            Scheme.of(scheme)
        check_flag("fuse", fuse)
        check_flag("fast_accum", fast_accum)
        self.quant_method = "bimetal"  # type: ignore[assignment]
        self.scheme, self.skip, self.fuse, self.fast_accum = scheme, checked_skip(skip), fuse, fast_accum

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        if isinstance(self.scheme, Scheme):
            fields["scheme"] = dataclasses.asdict(self.scheme) | {"dtype": dtype_name(self.scheme.dtype)}
        return fields

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **changes: Any) -> Any:
        fields = {key: value for key, value in config_dict.items() if key != "quant_method"}
        if isinstance(scheme := fields.get("scheme"), dict):
            fields["scheme"] = Scheme(**scheme | {"dtype": getattr(torch, scheme["dtype"])})
        return super().from_dict(fields, return_unused_kwargs, **changes)  # type: ignore[no-untyped-call]


@register_quantizer("bimetal")
class BimetalQuantizer(HfQuantizer):
    """To transformers no checkpoint is quantized yet, so it loads one tensor at a time, and only when asked."""

    quantization_config: BimetalConfig
    stored_config: object = None  # the checkpoint's own quantization_config
    is_trainable = False
    is_compileable = True

    def is_serializable(self) -> bool:
        return True  # see checkpoints/takeover.py

    def validate_environment(self, *arguments: Any, device_map: Any = None, **keywords: Any) -> None:
        """It is called again once "auto" has become a map."""
        self.device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        if not (files := keywords.get("checkpoint_files")):
            raise ValueError("BimetalConfig reads a checkpoint's files; for weights in memory, use bimetal.quantize_")
        self._waiting = model, files

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """Only here are the user's `key_mapping` and the model both at hand. It is not yet sharded or placed."""
        if "_waiting" not in vars(self):  # an adapter is being loaded
            return weight_conversions
        (model, files), config = vars(self).pop("_waiting"), self.quantization_config
        shards, stored = Shards(files), self.stored_config
        if stored is None and any(tensor.itemsize == 1 and tensor.dim() > 1 for tensor in shards.tensors.values()):
            name, folder = str(model.config.name_or_path), Path(files[0]).parent  # on the hub, named for the commit
            path = (Source(folder, None) if Path(name).is_dir() else Source(name, folder.name)).find(MODELOPT_FILE)
            stored = path and read_json(path)
        method = None if stored is None else method_of(stored)
        scheme = None if config.scheme is None else Scheme.of(config.scheme)
        check_something_is_asked(method, scheme)
        plan = Plan(model, shards, weight_conversions, method, scheme, config.skip, config.fast_accum)
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), HARMLESS}
        self._reader = _Reader(plan, weight_conversions)
        return [self._reader, *weight_conversions]

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> Any:
        check_nothing_is_missing(vars(self).pop("_reader").report.missing_keys)
        model.requires_grad_(False)
        return fuse_(model) if self.quantization_config.fuse else model


class _Reader(WeightConverter):
    """Claims our layers' stored tensors, and gives transformers the finished ones to place or offload.

    It reads them itself. transformers would cut a weight into shards before its scales were found, and would keep every
    page of the float checkpoint in memory until the end.
    """

    def __init__(self, plan: Plan, conversions: list[Any]) -> None:
        super().__init__("bimetal", "bimetal", [Transpose()])  # it must have an operation, which is never run
        self._plan, self.report = plan, None
        self._targets = {renamed(name, conversions): target for name, target in plan.claimed.items()}

    def __deepcopy__(self, memo: object) -> "_Reader":
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self._targets[source_key], "bimetal") if source_key in self._targets else (source_key, None)

    def add_tensor(self, *_: Any) -> None:
        pass

    def convert(
        self, layer_name: str, model: Any = None, config: Any = None, hf_quantizer: Any = None, loading_info: Any = None
    ) -> dict[str, Tensor]:
        self.report = loading_info
        device = torch.device(get_device(hf_quantizer.device_map, layer_name, valid_torch_device=True))
        return keep_own_parts(model, self._plan.load(layer_name, device))


def _leaving_the_stored_config_to_us(original: Any) -> Any:
    """transformers refuses a config of one method for a checkpoint of another. Other configs go through unchanged."""

    @functools.wraps(original)
    def get_hf_quantizer(config: Any, asked: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(asked, BimetalConfig):
            return original(config, asked, *arguments, **keywords)
        owners = (config, config.get_text_config(decoder=True))
        found = [
            vars(owner).pop(key, None) for owner in owners for key in ("quantization_config", "compression_config")
        ]
        if (stored := next(filter(None, found), None)) is not None:
            method_of(stored := stored if isinstance(stored, dict) else stored.to_dict())  # before any download
        quantizer, *rest = original(config, asked, *arguments, **keywords)
        quantizer.stored_config = stored
        return quantizer, *rest

    return get_hf_quantizer


modeling_utils.get_hf_quantizer = _leaving_the_stored_config_to_us(modeling_utils.get_hf_quantizer)  # type: ignore[attr-defined]
