"""Each writer's `quantization_config`, read as the scheme of each stored weight."""

import fnmatch
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from bimetal.checkpoints.compressed_tensors import CompressedTensors, is_our_block, mapping, unsupported
from bimetal.checkpoints.stored import Stored
from bimetal.formats import GROUP
from bimetal.nn.scheme import SCHEMES, Scheme
from bimetal.ops.core.checks import check_choice
from bimetal.ops.core.refusals import one_of

MODELOPT_FILE = "hf_quant_config.json"  # where older releases of ModelOpt put their config
_FP8 = torch.float8_e4m3fn
_SchemeFor = Callable[[Collection[str], Collection[str], Stored], Scheme | None]  # given a layer's names and classes


class Method(NamedTuple):
    scheme_for: _SchemeFor
    input_limit: float | None = None  # inputs saturate there


def method_of(config: object) -> Method:
    config = mapping("quantization_config", config)
    if "quantization" in config:  # MODELOPT_FILE
        config = mapping("quantization", config["quantization"])
    name = str(config.get("quant_method", "modelopt" if "quant_algo" in config else None))
    check_choice("quant_method", name, _READERS)
    return _READERS[name](config)


def _by_its_scale(inputs: str) -> _SchemeFor:
    """For writers whose FP8 weights may have one scale or one for each channel."""

    def scheme_for(names: Collection[str], classes: Collection[str], stored: Stored) -> Scheme | None:
        if not stored.is_8_bit:
            return None
        if inputs == "group":
            return SCHEMES["fp8_block"]
        weight, scale = stored.parts["weight"], stored.parts.get("weight_scale")
        has_channels = scale is not None and scale.numel() > weight.shape[:-2].numel()
        return Scheme(_FP8, "channel" if has_channels else "tensor", inputs)

    return scheme_for


def _fp8(config: dict[str, Any]) -> Method:
    """As AutoFP8, DeepSeek, Qwen and transformers write it."""
    activations, block = config.get("activation_scheme", "dynamic"), config.get("weight_block_size")
    check_choice("activation_scheme", str(activations), ("dynamic", "static"))
    if block is not None and not is_our_block(block):
        raise ValueError(f"weight_block_size is {block!r}; it must be {[GROUP, GROUP]} or null")
    if block and activations == "static":
        raise ValueError("activation_scheme is 'static'; with weight_block_size it must be 'dynamic'")
    return Method(_by_its_scale("group" if block else "static" if activations == "static" else "token"))


def _fbgemm(config: dict[str, Any]) -> Method:
    limit = config.get("activation_scale_ub", 1200.0)
    if type(limit) not in (int, float) or not limit > 0:
        raise ValueError(f"activation_scale_ub is {limit!r}; it must be a positive number")
    return Method(_by_its_scale("token"), limit)


def _modelopt(config: dict[str, Any]) -> Method:
    inputs = {"FP8": "static", "FP8_PER_CHANNEL_PER_TOKEN": "token", "FP8_PB_WO": "group"}
    check_choice("quant_algo", algorithm := str(config.get("quant_algo")).upper(), inputs)
    return Method(_by_its_scale(inputs[algorithm]))


def _quark_spec(name: str, spec: object) -> tuple[torch.dtype, str]:
    """Its dtype, and its granularity in a Scheme's words."""
    dtypes = {"int8": torch.int8, "fp8_e4m3": _FP8}
    if not isinstance(spec, dict) or spec.get("dtype") not in dtypes:
        raise unsupported(f"{name} in {spec.get('dtype') if isinstance(spec, dict) else spec or 'floats'}")
    kind = str(spec.get("qscheme")).removeprefix("per_")
    if name == "weight":
        is_known = kind == "tensor" or (kind == "channel" and spec.get("ch_axis") in (0, -2))
        is_known |= kind == "block" and is_our_block(spec.get("block_size"))
    elif not spec.get("is_dynamic"):
        is_known, kind = kind == "tensor", "static" if kind == "tensor" else f"static {kind}"
    else:
        is_known = kind in ("tensor", "channel") or (kind == "group" and spec.get("group_size") == GROUP)
        kind = "token" if kind == "channel" else kind
    if not is_known:
        raise unsupported(f"{name} with a scale per {kind}")
    return dtypes[spec["dtype"]], kind


def _quark_scheme(layer: object) -> Scheme | None:
    """`output_tensors` is how Quark describes an 8-bit KV cache, and the cache here is not one."""
    layer = mapping("a layer's quant config", layer)
    if layer.get("bias"):
        raise unsupported("quantized biases")
    if not layer.get("weight"):
        return None
    (dtype, weights), (input_dtype, inputs) = (_quark_spec(key, layer.get(key)) for key in ("weight", "input_tensors"))
    if dtype != input_dtype:
        raise unsupported(f"{one_of([dtype])} weights with {one_of([input_dtype])} activations")
    return Scheme(dtype, weights, inputs, dtype == torch.int8 and layer["input_tensors"].get("symmetric") is False)


def _quark(config: dict[str, Any]) -> Method:
    export = mapping("export", config.get("export") or {})
    check_choice("weight_format", str(export.get("weight_format", "real_quantized")), ["real_quantized"])
    for algorithm in config.get("algo_config") or ():
        if any(map(mapping("algo_config", algorithm).get, ("online_r1_rotation", "r3", "r4"))):
            raise unsupported("rotated weights (algo_config)")
    rules = [
        (pattern, _quark_scheme(layer))
        for key in ("layer_quant_config", "layer_type_quant_config")
        for pattern, layer in mapping(key, config.get(key) or {}).items()
    ]
    rules.append(("*", _quark_scheme(config.get("global_quant_config"))))

    def scheme_for(names: Collection[str], classes: Collection[str], stored: Stored) -> Scheme | None:
        matches = (scheme for pattern, scheme in rules if fnmatch.filter([*names, *classes], pattern))
        return next(matches) if stored.is_8_bit else None

    return Method(scheme_for)


_READERS: dict[str, Callable[[dict[str, Any]], Method]] = {
    "compressed-tensors": lambda config: Method(CompressedTensors(config).scheme_for),
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "modelopt": _modelopt,
    "quark": _quark,
}
