"""Lets a function see a model that transformers has built on the meta device and not yet filled. Any version does."""

from collections.abc import Callable
from typing import Any

from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin


@register_quantization_config("bimetal_skeleton")
class OnSkeleton(QuantizationConfigMixin):
    def __init__(self, function: Callable[[Any], None]) -> None:
        self.quant_method, self.function = "bimetal_skeleton", function  # type: ignore[assignment]

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer("bimetal_skeleton")
class _Caller(HfQuantizer):
    quantization_config: OnSkeleton
    is_trainable = False

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        self.quantization_config.function(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        """Leaves no trace: transformers would not cast a model that it knows to be quantized."""
        for module in model.modules():
            for name in ("is_quantized", "quantization_method", "hf_quantizer", "_weight_conversions"):
                vars(module).pop(name, None)
            for name in ("quantization_config", "_is_quantized", "_pre_quantization_dtype"):
                getattr(getattr(module, "config", None), "__dict__", {}).pop(name, None)
