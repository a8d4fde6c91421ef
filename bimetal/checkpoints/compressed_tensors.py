"""The `quantization_config` of `quant_method: compressed-tensors`, read and written."""

import re
from collections.abc import Collection
from typing import Any

import torch

from bimetal.backends.yaml_files import whole_number
from bimetal.formats import GROUP
from bimetal.nn.scheme import SCHEMES, Scheme
from bimetal.ops.core.checks import check_choice
from bimetal.ops.core.refusals import one_of

_VERSION = "0.21.0"  # of the library whose format is written
_TYPES = {"int": torch.int8, "float": torch.float8_e4m3fn}
_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_PRESETS = {
    "W8A8": SCHEMES["int8"],
    "INT8": SCHEMES["int8"],
    "FP8": Scheme(torch.float8_e4m3fn, "tensor", "static"),
    "FP8_DYNAMIC": SCHEMES["fp8"],
    "FP8_BLOCK": SCHEMES["fp8_block"],
    "UNQUANTIZED": None,
}
_REFUSED = {
    "transform_config": "rotated weights",
    "moe_sparsity_config": "sparse experts",
}


def unsupported(what: str) -> ValueError:
    return ValueError(
        f"the checkpoint has {what}; only dense int8 or FP8 weights with inputs of that type are supported"
    )


def mapping(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is {type(value).__name__}; it must be a JSON object")
    return value


def _patterns(name: str, value: object) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(pattern, str) for pattern in value):
        raise ValueError(f"{name} is {value!r}; it must be a list of strings")
    for pattern in value:
        try:
            re.compile(pattern[3:] if pattern.startswith("re:") else "")
        except re.error as error:
            raise ValueError(f"{name} has {pattern!r}; it must be a regular expression ({error})") from None
    return value


def _flag(arguments: dict[str, Any], key: str, default: bool) -> bool:
    """As compressed-tensors reads it, which takes a word in quotes too."""
    words = {"true": True, "1": True, "local": True, "false": False, "0": False, "none": False}
    if (word := str(value := arguments.get(key, default)).lower()) not in words:
        raise ValueError(f"{key} is {value!r}; it must be true or false")
    return words[word]


def is_our_block(block: object) -> bool:
    return block == f"{GROUP}x{GROUP}" or (isinstance(block, list) and list(map(whole_number, block)) == [GROUP, GROUP])


def _dtype_and_strategy(name: str, arguments: dict[str, Any]) -> tuple[torch.dtype, str]:
    bits, kind = whole_number(arguments.get("num_bits", 8)), str(arguments.get("type", "int")).lower()
    if bits != 8 or kind not in _TYPES:
        raise unsupported(f"{bits!r}-bit {kind} {name}")
    size = whole_number(arguments.get("group_size"))
    strategy = str(arguments.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group"))
    strategy = strategy.lower()
    if strategy == "group" and (name == "weights" or size != GROUP):
        raise unsupported(f"{name} in groups of {size}")
    if strategy == "block" and not is_our_block(block := arguments.get("block_structure")):
        raise ValueError(f"block_structure is {block!r}; it must be {[GROUP, GROUP]}")
    return _TYPES[kind], strategy


def _scheme(group: dict[str, Any]) -> Scheme | None:
    weights, inputs = group.get("weights"), group.get("input_activations")
    if group.get("output_activations"):
        raise unsupported("quantized outputs (output_activations)")
    if weights is None:
        if inputs is None:
            return None
        raise unsupported("activation-only quantization")
    dtype, weight_strategy = _dtype_and_strategy("weights", mapping("weights", weights))
    if inputs is None:
        raise unsupported("weight-only quantization (W8A16)")
    input_dtype, input_strategy = _dtype_and_strategy("activations", mapping("input_activations", inputs))
    if input_dtype != dtype:
        raise unsupported(f"{one_of([dtype])} weights with {one_of([input_dtype])} activations")
    if not _flag(weights, "symmetric", True):
        raise unsupported("asymmetric weights")
    if not _flag(inputs, "dynamic", False):
        if input_strategy != "tensor":
            raise unsupported(f"static activation scales per {input_strategy}")
        input_strategy = "static"
    return Scheme(dtype, weight_strategy, input_strategy, not _flag(inputs, "symmetric", True))


def _check_format(stored_as: object) -> None:
    if stored_as is not None:
        check_choice("format", stored_as, _FORMATS)


class CompressedTensors:
    def __init__(self, config: dict[str, Any]) -> None:
        for key, what in _REFUSED.items():
            if config.get(key):
                raise unsupported(f"{what} ({key})")
        # Sparse weights that are stored dense are only weights with many zeros.
        sparsity = mapping("sparsity_config", config.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense":
            raise unsupported(f"sparse weights ({sparsity})")
        self._ignore = _patterns("ignore", config.get("ignore") or [])
        self._schemes: dict[str, Scheme | None] = {}
        for name, group in mapping("config_groups", config.get("config_groups")).items():
            if isinstance(group, list):
                if name.upper() not in _PRESETS:
                    raise unsupported(f"the scheme {name}")
                scheme, targets = _PRESETS[name.upper()], group
            else:
                scheme, targets = _scheme(mapping(name, group)), group.get("targets")
                _check_format(scheme and group.get("format"))
            self._schemes |= dict.fromkeys(_patterns(f"{name}.targets", targets), scheme)
        _check_format(config.get("format"))

    def scheme_for(self, names: Collection[str], classes: Collection[str], stored: object) -> Scheme | None:
        """As in compressed-tensors, a name beats a regular expression, which beats a class."""

        def matches(pattern: str) -> bool:
            if pattern.startswith("re:"):
                return any(re.match(pattern[3:], each) for each in names)
            return pattern in names or pattern in classes

        targets = [] if any(map(matches, self._ignore)) else list(filter(matches, self._schemes))
        if not targets:
            return None
        return self._schemes[min(targets, key=lambda target: (target not in names, target in classes, target))]


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    kind = "int" if scheme.dtype == torch.int8 else "float"
    weights = {"num_bits": 8, "type": kind, "symmetric": True, "dynamic": False, "strategy": scheme.weights}
    is_static = scheme.inputs == "static"
    inputs = weights | {"symmetric": not scheme.asymmetric, "dynamic": not is_static}
    inputs["strategy"] = "tensor" if is_static else scheme.inputs
    if scheme.weights == "block":
        weights["block_structure"], inputs["group_size"] = [GROUP, GROUP], GROUP
    return {"targets": targets, "format": f"{kind}-quantized", "weights": weights, "input_activations": inputs}


def quantization_config(layers: dict[Scheme, list[str]], ignore: list[str], is_plain: bool) -> dict[str, Any]:
    """`layers` has the targets of each scheme, and `ignore` the names of the other linear layers.

    Unless it `is_plain`, a group has a key that makes compressed-tensors refuse a model that it would load as noise.
    """
    groups = [_group(scheme, targets if len(layers) > 1 else ["Linear"]) for scheme, targets in layers.items()]
    groups[0] |= {} if is_plain else {"load_with_bimetal": True}
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "version": _VERSION,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignore,
    }
