"""The quantization schemes in plain torch, sharing no code with the package."""

import torch

from tests.support import FP8, saturate

SIMULATIONS = {
    "int8": (torch.int8, "token", "token"),
    "fp8": (FP8, "token", "token"),
    "fp8_block": (FP8, "block", "group"),
}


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


def rounded(x, dtype, granularity):
    q, scale = simulate_quantize(x, dtype, granularity)
    return (q.float() * _spread(scale, x, granularity)).nan_to_num(0).to(x.dtype)


def simulate_rounding_(model, dtype, weights, inputs):
    """For any model: rounds the matrices and the inputs of its linear layers and experts, and leaves them in floats."""
    for name, module in model.named_modules():
        is_layer = isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"
        if (is_layer and name != "lm_head") or name.endswith("experts"):
            for part, weight in module.named_parameters(recurse=False):
                if "bias" not in part and weight.dim() > 1:
                    matrices = [rounded(each, dtype, weights) for each in weight.view(-1, *weight.shape[-2:])]
                    setattr(module, part, torch.nn.Parameter(torch.stack(matrices).view_as(weight), False))
            module.register_forward_pre_hook(lambda _, x: (rounded(x[0], dtype, inputs), *x[1:]) if x else x)
    return model
