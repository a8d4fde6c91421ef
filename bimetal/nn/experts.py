"""The 8-bit experts of a mixture."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from bimetal.formats import FLOAT_TYPES, GATES, GROUP
from bimetal.nn.eight_bit import EightBitLayer, result_dtype
from bimetal.nn.layouts import Layout, layout_of
from bimetal.nn.no_gradient import needing_gradient, refusing_backward
from bimetal.nn.scheme import Scheme
from bimetal.ops.core.checks import check_choice, check_integer, check_tensor
from bimetal.ops.core.refusals import calling
from bimetal.ops.moe.layer import moe

_NAMES = {"x": "hidden_states", "topk_ids": "top_k_index", "topk_weights": "top_k_weights"}
_NAMES |= {"up": "gate_up_proj", "down": "down_proj"}


class Experts(EightBitLayer):
    """`bimetal.moe` as a layer, with the names and the call of transformers' experts. For inference only.

    A new layer holds zeros: fill it with `load_state_dict`, or make it with `from_float`. `dtype` is the biases'.
    """

    _weight_names = ("gate_up_proj", "down_proj")

    gate_up_proj: Tensor
    gate_up_proj_scale: Tensor
    gate_up_proj_bias: Tensor | None
    gate_up_proj_input_scale: Tensor | None
    down_proj: Tensor
    down_proj_scale: Tensor
    down_proj_bias: Tensor | None
    down_proj_input_scale: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: Scheme | str = "int8",
        activation: str = "silu",
        fast_accum: bool = False,
    ) -> None:
        super().__init__(_nearest(Scheme.of(scheme)), fast_accum)
        check_integer("num_experts", num_experts, 1)
        check_integer("hidden_size", hidden_size, 1)
        check_integer("intermediate_size", intermediate_size, 1)
        check_choice("activation", activation, GATES)
        if self.scheme.weights == "block" and intermediate_size % GROUP:
            needed = f"with block scales it must be a multiple of {GROUP}, so use 'fp8' or 'int8'"
            raise ValueError(f"intermediate_size is {intermediate_size}; {needed}")
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.activation = activation
        shapes = {"gate_up_proj": (2 * intermediate_size, hidden_size), "down_proj": (hidden_size, intermediate_size)}
        for name, (n, k) in shapes.items():
            self._add_bias(f"{name}_bias", (num_experts, n) if bias else None, device, dtype)
            self._add_weight(name, (num_experts, n, k), device)
            self._add_input_scale(f"{name}_input_scale", device)

    @classmethod
    def from_float(
        cls, experts: torch.nn.Module, scheme: Scheme | str = "int8", *, fast_accum: bool = False
    ) -> "Experts":
        """Rounds the weights of a transformers model's experts to nearest, on their device, into a new layer."""
        if (layout := layout_of(experts)) is None or not layout.activation:
            needed = f"a transformers model's experts, gated by one of {', '.join(GATES)}"
            raise TypeError(f"experts is {type(experts).__name__}; it must be {needed}")
        return cls._converted(experts, layout, Scheme.of(scheme), fast_accum)

    @classmethod
    def _like(cls, module: Any, layout: Layout, scheme: Scheme) -> "Experts":
        assert layout.activation
        weight, has_bias = module.down_proj, getattr(module, "down_proj_bias", None) is not None
        count, hidden, intermediate = (weight.mT if layout.is_transposed else weight).shape
        kind = SortedExperts if layout.takes_sorted_rows else cls
        return kind(
            count, hidden, intermediate, has_bias, "meta", weight.dtype, scheme=scheme, activation=layout.activation
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = check_tensor("hidden_states", hidden_states, FLOAT_TYPES)
        if "parametrizations" in self._modules:  # as peft's adapters for experts are
            raise ValueError("8-bit experts have a parametrization; to have one they must be floats (experts=False)")
        held: Any = self.recoded() or self
        result = calling(
            _NAMES,
            moe,
            x.to(result_dtype(x)),
            held.gate_up_proj,
            held.gate_up_proj_scale,
            held.down_proj,
            held.down_proj_scale,
            top_k_index,
            top_k_weights,
            activation=self.activation,
            up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            up_input_scale=held.gate_up_proj_input_scale,
            down_input_scale=held.down_proj_input_scale,
            fast_accum=self.fast_accum,
        ).to(x.dtype)  # as transformers' experts do, under autocast too
        for source in (needing_gradient(x), needing_gradient(top_k_weights)):
            result = result if source is None else refusing_backward(result, source)
        return result

    def extra_repr(self) -> str:
        sizes = (f"{name}={getattr(self, name)}" for name in ("num_experts", "hidden_size", "intermediate_size"))
        return f"{', '.join(sizes)}, {self.activation}, {super().extra_repr()}"


class SortedExperts(Experts):
    """Llama 4 gives every token to every expert in turn, times the router's weight, which is 0 for all but a few."""

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        rows = hidden_states.reshape(len(self.down_proj), -1, self.hidden_size)
        experts = torch.arange(len(rows), device=rows.device)[:, None, None]
        ids = experts.where(rows.any(-1, keepdim=True), -1)  # a row of zeros gives zeros
        return super().forward(rows, ids, torch.ones_like(ids, dtype=torch.float32)).flatten(0, 1)


def _nearest(scheme: Scheme) -> Scheme:
    """Gate and up have scales of their own, and `moe` has no zero points and measures no whole tensor."""
    if scheme.weights == "block":
        return scheme
    inputs = "static" if scheme.inputs == "static" and not scheme.asymmetric else "token"
    return dataclasses.replace(scheme, weights="channel", inputs=inputs, asymmetric=False)
