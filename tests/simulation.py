"""The quantization schemes in plain torch, sharing no code with the package."""

import torch

from tests.support import saturate


def _peaks(x, granularity):
    if granularity == "tensor":
        return x.abs().max().reshape(1)
    if granularity == "token":
        return x.abs().amax(-1, keepdim=True)
    groups = torch.stack([group.abs().amax(-1) for group in x.split(128, -1)], -1)
    return groups if granularity == "group" else torch.stack([rows.amax(0) for rows in groups.split(128)])


def _spread(scale, like, granularity):
    if granularity in ("group", "block"):
        scale = scale[..., torch.arange(like.shape[-1]) // 128]
    return scale[torch.arange(len(like)) // 128] if granularity == "block" else scale


def simulate_quantize(x, dtype, granularity, scale=None):
    x = x.detach().float()
    if scale is None:
        scale = _peaks(x, granularity) / (127 if dtype == torch.int8 else torch.finfo(dtype).max)
    return saturate(x / _spread(scale, x, granularity), dtype), scale


class SimulatedLinear(torch.nn.Module):
    def __init__(self, layer, dtype, weights, inputs, input_scale=None):
        super().__init__()
        self.layer, self.dtype, self.weights, self.inputs, self.input_scale = layer, dtype, weights, inputs, input_scale

    def forward(self, x):
        """Rounds where the docs say. A last bit that differs flips 8-bit roundings in all later layers."""
        a, a_scale = simulate_quantize(x, self.dtype, self.inputs, self.input_scale)
        b, b_scale = simulate_quantize(self.layer.weight, self.dtype, self.weights)
        a, b = a.double(), b.double()
        if self.weights == "block":
            y = ((a * _spread(a_scale, a, "group")) @ (b * _spread(b_scale, b, "block")).T).float()
        else:
            y = (a @ b.T).float() * a_scale * b_scale.flatten()
        return (y if self.layer.bias is None else y + self.layer.bias).to(x.dtype)


def simulate_(model, *scheme):
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            model.set_submodule(name, SimulatedLinear(layer, *scheme))
    return model
