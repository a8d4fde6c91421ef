"""For ops that write to their arguments."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from bimetal.ops.overlap import byte_span, check_distinct_elements, check_no_overlap


def guarding_writes(
    plan: Callable[..., object], samples: Mapping[str, Tensor | None], written: Collection[str]
) -> Callable[..., None]:
    """Refuses each call in which a `written` tensor overlaps another, and tells autograd of the write.

    `samples` are the plan's leading arguments, in order, as one call gave them.
    """
    names = list(samples)
    spans = {names.index(name): byte_span(tensor) for name, tensor in samples.items() if tensor is not None}
    targets = []
    for name in written:
        if (tensor := samples[name]) is not None:
            check_distinct_elements(name, tensor)
            index = names.index(name)
            targets.append((index, spans[index], [(other, span) for other, span in spans.items() if other != index]))

    def run(*arguments: Tensor) -> None:
        for index, own_span, others in targets:
            start = arguments[index].data_ptr()
            for other, span in others:
                if -own_span < start - arguments[other].data_ptr() < span:
                    check_no_overlap(names[index], arguments[index], names[other], arguments[other])
        plan(*arguments)
        for index, _, _ in targets:
            torch.autograd.graph.increment_version(arguments[index])

    return run
