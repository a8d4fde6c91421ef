"""What Linear and Experts share: 8-bit weights and their scales, which no cast, pickle or state_dict may corrupt."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from bimetal.backends.torch_internals import are_tensors_unread, is_any_autocast_enabled
from bimetal.checkpoints.takeover import take_over_save_pretrained
from bimetal.formats import FLOAT_TYPES
from bimetal.nn.fusion.derived import Derived
from bimetal.nn.fusion.recoding import Recoding, gains_by_recoding
from bimetal.nn.layouts import Layout, current_tensors
from bimetal.nn.scheme import Scheme
from bimetal.ops.core.checks import check_dtype, check_flag, check_tensor
from bimetal.ops.core.refusals import one_of, shape_error

_Layer = TypeVar("_Layer", bound="EightBitLayer")


class EightBitLayer(torch.nn.Module):
    """Weights are parameters, which is what libraries count, offload and shard. Scales are buffers."""

    _weight_names: ClassVar[tuple[str, ...]]
    _version = 1  # of the state_dict, which torch records in its metadata
    _is_hf_initialized = True  # or transformers would fill it with random numbers
    _hf_quantized_needs_local_tp = True  # it takes a rank's own tensors, not DTensors

    # A layer in an older pickle has neither of its own.
    fast_accum = False  # as for `gemm`
    float_dtype: torch.dtype | None = None  # of the layer whose place it took, if any
    recodes = False  # see fusion/recoding.py
    _recoding: Recoding | None = None

    def __init__(self, scheme: Scheme | str, fast_accum: bool) -> None:
        torch.nn.Module.__init__(self)  # not torch.nn.Linear's, which makes a float weight
        check_flag("fast_accum", fast_accum)
        self.scheme, self.fast_accum = Scheme.of(scheme), fast_accum
        self.derived = Derived()
        take_over_save_pretrained()

    @classmethod
    def _like(cls: type[_Layer], module: Any, layout: Layout, scheme: Scheme) -> _Layer:
        """One for a float module's place, on the meta device."""
        raise NotImplementedError

    @classmethod
    def _converted(cls: type[_Layer], module: Any, layout: Layout, scheme: Scheme, fast_accum: bool) -> _Layer:
        check_flag("fast_accum", fast_accum)
        check_convertible("layer", module, layout, scheme)
        new = cls._like(module, layout, scheme)
        for part, tensor in current_tensors(module, layout).items():
            if part in cls._weight_names:
                q, scale = new.scheme.quantize(layout.arranged(part, tensor))
                setattr(new, part, q)
                setattr(new, f"{part}_scale", scale)
            else:
                setattr(new, part, Parameter(layout.arranged(part, tensor).clone(), False))
        new.fast_accum = fast_accum
        return new.train(module.training)

    def _add_weight(self, name: str, shape: tuple[int, ...], device: torch.device | str | None) -> None:
        setattr(self, name, torch.zeros(shape, dtype=self.scheme.dtype, device=device))
        scale_shape = self.scheme.weight_format.scale_shape(shape)
        self.register_buffer(f"{name}_scale", torch.ones(scale_shape, dtype=torch.float32, device=device))

    def _add_bias(
        self, name: str, shape: tuple[int, ...] | None, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        """Before any weight: models take the dtype of their first parameter for their own."""
        check_dtype("dtype", dtype or torch.get_default_dtype(), FLOAT_TYPES)
        bias = None if shape is None else Parameter(torch.zeros(shape, dtype=dtype, device=device), False)
        self.register_parameter(name, bias)

    def _add_input_scale(self, name: str, device: torch.device | str | None) -> None:
        is_static = self.scheme.inputs == "static"
        self.register_buffer(name, torch.ones(1, dtype=torch.float32, device=device) if is_static else None)

    def recode_(self) -> None:
        """Now, and whenever it is moved, loaded or copied, if it is then on a GPU where that gains anything."""
        self.recodes, self._recoding = True, None
        if all(gains_by_recoding(self._parameters.get(name)) for name in self._weight_names):
            self._recoding = Recoding(self, self._weight_names)

    def recoded(self) -> Recoding | None:
        if self._recoding is None or self._recoding.watch.has_same_members():
            return self._recoding
        if not is_compiling():
            self._recoding = None  # it would keep the old weights alive
        return None

    def _recode_again(self) -> None:
        if self.recodes and not are_tensors_unread():
            self.recode_()

    def __setattr__(self, name: str, value: Any) -> None:
        is_weight = name in self._weight_names and isinstance(value, Tensor)
        super().__setattr__(name, _frozen(value) if is_weight else value)

    def __getstate__(self) -> dict[str, Any]:
        """torch cannot unpickle an FP8 tensor, so a weight travels as bytes."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        weights = {name: getattr(self, name).view(torch.int8) for name in self._weight_names}
        return state | {"_parameters": self._parameters | weights, "_recoding": None, "derived": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"derived": Derived()})  # type: ignore[no-untyped-call]
        for name in self._weight_names:
            weight = self._buffers.pop(name, self._parameters.get(name))  # 0.1.0 held it as a buffer
            setattr(self, name, weight.view(self.scheme.dtype))  # type: ignore[union-attr]
        self._recode_again()
        take_over_save_pretrained()

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]
        replica._recoding = None
        return replica

    def _apply(self: _Layer, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Layer:
        """`half()`, `to(dtype)` and the like all come through here. Weights and scales follow only their device."""
        weights = [getattr(self, name) for name in self._weight_names]
        kept = {id(tensor) for tensor in (*weights, *self._buffers.values())}

        def cast(dtype: torch.dtype, device: torch.device) -> Tensor:
            return fn(torch.empty(0, dtype=dtype, device=device))

        def keeping_dtype(tensor: Tensor) -> Tensor:
            if id(tensor) in kept and (probe := cast(tensor.dtype, tensor.device)).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        self.float_dtype = self.float_dtype and cast(self.float_dtype, weights[0].device).dtype
        super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]
        for name in self._parameters.keys() & self._weight_names:  # some moves make new parameters
            setattr(self, name, self._parameters[name])
        self._recode_again()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """torch would cast a weight of another dtype, and so turn a float checkpoint into zeros."""
        faults = []
        for part in (*self._weight_names, *self._buffers):
            if not isinstance(value := state_dict.get(prefix + part), Tensor):
                continue
            if part in self._weight_names and value.dtype != self.scheme.dtype:
                faults.append(f"{part} is {one_of([value.dtype])}; it must be {one_of([self.scheme.dtype])}")
            elif fault := scale_fault(part, value):
                faults.append(fault)
        rest[-1].extend(prefix + fault for fault in faults)
        if not faults:
            super()._load_from_state_dict(state_dict, prefix, *rest)
            self._recode_again()

    def extra_repr(self) -> str:
        scheme = self.scheme
        flags = ", asymmetric" * scheme.asymmetric + ", fast_accum" * bool(self.fast_accum)
        flags += ", recoded" * bool(self.recoded())
        return f"{one_of([scheme.dtype])}, weights={scheme.weights}, inputs={scheme.inputs}{flags}"


def check_convertible(name: str, module: torch.nn.Module, layout: Layout, scheme: Scheme) -> None:
    if scheme.inputs == "static":
        raise ValueError(
            "the scheme's inputs are 'static', which needs calibration; load such layers from a checkpoint"
        )
    for part in layout.weight_names:
        if 0 in (weight := check_tensor(f"{name}.{part}", getattr(module, part), FLOAT_TYPES)).shape:
            raise shape_error(f"{name}.{part}", weight, f"at least {[1] * weight.dim()}")
        scheme.check_runs_on(weight.device)


def _never(*_: object, **__: object) -> bool:
    return False


def _frozen(weight: Tensor) -> Parameter:
    """FP8 codes are no more a model's floats than int8 ones: they must not set `model.dtype`, nor be trained.

    These are attributes and not a subclass's methods, since torch.compile takes only plain parameters everywhere.
    """
    weight = weight if isinstance(weight, Parameter) else Parameter(weight, False)
    weight.requires_grad = False
    vars(weight).update(is_floating_point=_never, requires_grad_=_never)
    return weight


def scale_fault(part: str, tensor: Tensor) -> str | None:
    """Why this cannot be a layer's `part`, if it is a scale. A weight's may be negative, or 0 for a row of zeros."""
    if not part.endswith("scale") or tensor.is_meta:
        return None
    if not tensor.float().isfinite().all():
        return f"{part} holds NaN or infinity; it must be finite"
    if part.endswith("input_scale") and not (tensor.float() > 0).all():
        return f"{part} is {float(tensor.min())}; it must be positive"
    return None


def result_dtype(x: Any) -> torch.dtype:
    """What a float layer would return for `x`."""
    if is_any_autocast_enabled() and x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype  # type: ignore[no-any-return]
