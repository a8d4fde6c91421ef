"""gfx942 multiplies e4m3fnuz, so its kernels recode e4m3fn in the K loop. A fused layer does that once instead.

Apart from -0 and NaN, an e4m3fn byte is also the e4m3fnuz code of half its value. So the layer keeps its one e4m3fn
weight, and gives the ops a view of it as e4m3fnuz, with doubled scales.
"""

from typing import Any

import torch
from torch import Tensor

from bimetal.backends.selector import find_gpu
from bimetal.nn.fusion.watch import Watch

_NEGATIVE_ZERO, _MAGNITUDE = 0x80, 0x7F  # a NaN has every bit of the magnitude


class Recoding:
    """Has a layer's weights and scales under the layer's names for them. They are right while `watch` holds."""

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None

    def __init__(self, layer: Any, weight_names: tuple[str, ...]) -> None:
        self.watch = Watch()
        names = [name for name, buffer in layer._buffers.items() if name.endswith("scale") and buffer is not None]
        scales = {name: 2 * self._watched(layer, name) for name in names}
        for name in weight_names:
            weight, scale = self._watched(layer, name), scales[f"{name}_scale"]
            setattr(self, name, weight.view(torch.float8_e4m3fnuz))
            has_nan = _clear_negative_zeros(weight)  # a NaN's byte now means 240, so the scale must stand in for it
            scale.masked_fill_(has_nan if has_nan.shape == scale.shape else has_nan.any(), torch.nan)
        for name in layer._buffers:
            setattr(self, name, layer.derived.keep(name, scales[name]) if name in scales else None)

    def _watched(self, layer: Any, name: str) -> Tensor:
        self.watch.member(layer, name)
        tensor = self.watch.value(getattr(layer, name))
        self.watch.view(tensor, alias := tensor.detach())
        return alias


def gains_by_recoding(weight: Tensor | None) -> bool:
    if weight is None or weight.dtype != torch.float8_e4m3fn or not (weight.is_cuda or weight.is_cpu):
        return False
    return (gpu := find_gpu(weight.device)) is not None and torch.float8_e4m3fnuz in gpu.target.fp8_types


def _clear_negative_zeros(weight: Tensor) -> Tensor:
    """Returns which rows hold a NaN. No value changes, so the write is kept from any other watch on the weight."""
    has_nan = []
    with torch.inference_mode(weight.is_inference()):
        codes = weight.data.view(torch.uint8)
        for matrix in codes if codes.dim() == 3 else [codes]:
            has_nan.append((matrix.masked_fill_(matrix == _NEGATIVE_ZERO, 0) & _MAGNITUDE).amax(-1) == _MAGNITUDE)
    return torch.cat(has_nan).view(*weight.shape[:-1], 1)
