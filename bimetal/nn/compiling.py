"""What torch.compile should know about our layers."""

from typing import Any


def compile_options() -> dict[str, Any]:
    """For `torch.compile(model, options=...)`: layers that share an input then share one quantizer launch."""
    from bimetal.nn.merge_quantizers import MergeQuantizers  # inductor takes seconds to import

    return {"post_grad_custom_pre_pass": MergeQuantizers()}
