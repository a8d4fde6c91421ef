"""`tune --model` has the shapes that a loaded model really runs."""

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import bimetal
from bimetal.tools.tune.model_shapes import model_experts, model_weights
from tests.integrations.architectures import output, tiny


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.weights, self.experts = set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "bimetal" and "gemm" in op.__name__:
            self.weights.add(tuple(args[1].shape))
        elif op.__name__.startswith("moe"):
            self.experts.add((len(args[3]), args[5].shape[-1], *args[3].shape[1:]))
        return op(*args, **kwargs or {})


@pytest.mark.filterwarnings("ignore:.*leaves in float")
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt2", {}),
        ("starcoder2", {"intermediate_size": 320, "num_key_value_heads": 1}),
        ("deepseek_v3", {"n_shared_experts": 3, "num_experts_per_tok": 2}),
        ("qwen3_next", {}),
    ],
)
def test_it_covers_what_runs(tmp_path, name, changes):
    tiny(name, **changes).save_pretrained(tmp_path)
    models = [bimetal.from_pretrained(tmp_path, scheme=scheme) for scheme in ("int8", "fp8_block")]
    with Shapes() as run:
        list(map(output, models))
    assert len(run.weights) > 2
    assert run.weights <= set(model_weights(tmp_path, 1))
    assert run.experts == set(model_experts(tmp_path, 1))


def test_on_two_ranks(tmp_path):
    tiny("qwen3_moe", num_experts_per_tok=2).save_pretrained(tmp_path)
    assert {(64, 128), (128, 64), (192, 128)} <= set(model_weights(tmp_path, 2))  # q, o, and engines' q, k and v
    assert model_experts(tmp_path, 2) == [(4, 2, 128, 64)]
