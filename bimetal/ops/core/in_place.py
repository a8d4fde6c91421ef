"""For ops that write to their arguments."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch._C import _increment_version

from bimetal.ops.core.overlap import byte_span, check_distinct_elements, check_no_overlap

_Result = TypeVar("_Result")


def guarding_writes(
    plan: Callable[[Any], _Result], samples: Mapping[str, object], written: Collection[str]
) -> Callable[[Sequence[Any]], _Result]:
    """Refuses each call in which a `written` tensor overlaps another, and tells autograd of the write.

    A plan takes its arguments as one sequence. `samples` are the leading ones, in order, as one call gave them.
    """
    names = list(samples)
    spans = {names.index(name): byte_span(value) for name, value in samples.items() if isinstance(value, Tensor)}
    targets = []
    for name in written:
        if isinstance(tensor := samples[name], Tensor):
            check_distinct_elements(name, tensor)
            index = names.index(name)
            targets.append((index, spans[index], [(other, span) for other, span in spans.items() if other != index]))

    def run(arguments: Sequence[Any]) -> _Result:
        for index, own_span, others in targets:
            start = arguments[index].data_ptr()
            for other, span in others:
                if -own_span < start - arguments[other].data_ptr() < span:
                    check_no_overlap(names[index], arguments[index], names[other], arguments[other])
        result = plan(arguments)
        for index, _, _ in targets:
            _increment_version((arguments[index],))
        return result

    return run
