"""A transformers model's own save_pretrained would write our layers' codes as if they were floats."""

import functools
import sys
from typing import Any


def take_over_save_pretrained() -> None:
    """For the class, since a layer may be put into any part of a model, which then knows nothing of it."""
    if (base := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)) is not None:
        _wrap(base)


@functools.cache
def _wrap(base: Any) -> None:
    original = base.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> Any:
        from bimetal.checkpoints.save import described  # which imports the layers that call us

        with described(model, keywords.get("state_dict")) as changes:
            return original(model, *arguments, **keywords | changes)

    base.save_pretrained = save_pretrained
