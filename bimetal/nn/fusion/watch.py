"""What was true of a module when it was fused. While any of it is not, the module runs its own forward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from bimetal.backends.torch_internals import has_global_hooks, has_hooks, members_of, version_of

HookTest = Callable[[torch.nn.Module], bool]


def unfused_class(module: torch.nn.Module) -> Any:
    return getattr(type(module), "unfused_class", type(module))


def runs_its_forward(module: torch.nn.Module, is_hooked: HookTest = has_hooks) -> bool:
    """And nothing else, when it is called."""
    is_called_as_usual = type(module).__call__ is torch.nn.Module.__call__
    return is_called_as_usual and not is_hooked(module) and "forward" not in vars(module)


class Watch:
    def __init__(self) -> None:
        self._members: list[tuple[dict[str, Any], str, object]] = []
        self._modules: list[tuple[torch.nn.Module, type[torch.nn.Module], object, HookTest]] = []
        self._views: list[tuple[Tensor, Tensor, int]] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._conditions: list[Callable[[], object]] = []

    def member(self, owner: torch.nn.Module, name: str, is_hooked: HookTest = has_hooks) -> None:
        """That it is not replaced; and if it is a module, that it gains no hook and keeps its forward."""
        members = next(each for each in members_of(owner) if name in each)
        self._members.append((members, name, member := members[name]))
        if isinstance(member, torch.nn.Module):
            self._modules.append((member, kind := unfused_class(member), kind.forward, is_hooked))

    def view(self, part: Tensor, whole: Tensor) -> None:
        self._views.append((part, whole, part.data_ptr() - whole.data_ptr()))

    def value(self, tensor: Tensor) -> Tensor:
        """For one that was copied, or compared with another."""
        self._versions.append((tensor, version_of(tensor)))
        return tensor

    def condition(self, is_met: Callable[[], object]) -> None:
        self._conditions.append(is_met)

    def holds(self) -> bool:
        for module, kind, forward, is_hooked in self._modules:
            if is_hooked(module) or kind.forward is not forward or "forward" in module.__dict__:
                return False
        return not has_global_hooks() and self.has_same_members()

    def has_same_members(self) -> bool:
        for members, name, member in self._members:
            if members.get(name) is not member:
                return False
        for is_met in self._conditions:
            if not is_met():
                return False
        if is_compiling():  # a trace can see neither addresses nor versions
            return True
        for part, whole, offset in self._views:
            if part.data_ptr() - whole.data_ptr() != offset:
                return False
        return all(version_of(tensor) == version for tensor, version in self._versions)
