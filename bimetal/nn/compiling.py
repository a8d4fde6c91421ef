"""What torch.compile should know about our layers."""

from typing import Any


def compile_options() -> dict[str, Any]:
    """For `torch.compile(model, options=...)`: layers then share a quantizer launch, and norms add residuals."""
    from bimetal.nn.fusion.graph_pass import GraphPass  # inductor takes seconds to import

    return {"post_grad_custom_pre_pass": GraphPass()}
