"""Which float modules an 8-bit layer can replace, and how they hold their weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from bimetal.backends.torch_internals import hooks_of
from bimetal.nn.fusion import probes

# By name, so that transformers is not imported. Any other subclass of torch.nn.Linear may compute something else.
_IS_TRANSPOSED = {
    "torch.nn.modules.linear.Linear": False,
    "transformers.models.falcon.modeling_falcon.FalconLinear": False,
    "transformers.pytorch_utils.Conv1D": True,
}
_LLAMA_4 = "transformers.models.llama4.modeling_llama4.Llama4TextExperts"
_EXPERTS_PARTS = {"gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"}
REPARAMETRIZING_HOOKS = (WeightNorm, SpectralNorm, prune.BasePruningMethod)  # each sets a tensor before every call


class Layout(NamedTuple):
    is_transposed: bool = False  # a weight is [..., K, N]
    activation: str | None = None  # of experts; a linear layer has none
    is_interleaved: bool = False  # the rows of gate and up alternate
    takes_sorted_rows: bool = False  # it is called with each expert's rows, not with a router's choices

    @property
    def weight_names(self) -> tuple[str, ...]:
        return ("gate_up_proj", "down_proj") if self.activation else ("weight",)

    def ordered(self, part: str, tensor: Tensor) -> Tensor:
        """With the gates first. `tensor` is `[E, N, ...]`."""
        if self.is_interleaved and part.startswith("gate_up"):
            return torch.cat([tensor[:, 0::2], tensor[:, 1::2]], 1)
        return tensor

    def arranged(self, part: str, tensor: Tensor) -> Tensor:
        """A weight or bias of the float module, as our layers hold it."""
        return self.ordered(part, tensor.mT if self.is_transposed and not part.endswith("bias") else tensor)


def layout_of(module: Any) -> Layout | None:
    kind = parametrize.type_before_parametrizations(module)
    if (name := f"{kind.__module__}.{kind.__qualname__}") in _IS_TRANSPOSED:
        return Layout(_IS_TRANSPOSED[name])
    if name == _LLAMA_4:
        activation = probes.activation_of(module.act_fn)
        return Layout(True, activation, takes_sorted_rows=True) if activation else None
    # transformers gives these flags to experts whose forward it may swap, which is to say that it does nothing more.
    if not getattr(module, "has_gate", False) or getattr(module, "has_post_expert_norm", False):
        return None
    gate: Callable[[Tensor], Tensor] | None = getattr(module, "_apply_gate", None)
    if gate is None or not set(module.state_dict()) <= _EXPERTS_PARTS or not (found := probes.gate_of(gate)):
        return None
    return Layout(module.is_transposed, *found)


def current_tensors(module: torch.nn.Module, layout: Layout) -> dict[str, Tensor]:
    """Its weights and biases as its next call would find them."""
    for hook in hooks_of(module)["_forward_pre_hooks"].values():
        if isinstance(hook, REPARAMETRIZING_HOOKS):
            hook(module, None)
    tensors = {
        part: getattr(module, part, None) for part in (_EXPERTS_PARTS if layout.activation else ("weight", "bias"))
    }
    return {part: tensor.detach() for part, tensor in tensors.items() if tensor is not None}
