"""Tensor and expert parallelism in two CPU processes: `python -m tests.integrations.two_ranks EMPTY_FOLDER`."""

import os
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import bimetal
from tests.integrations.architectures import distance, output, tiny
from tests.support import assert_same_bits

WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256}
CASES = {
    "llama": ("int8", {"attention_bias": True}),
    "phi3": ("fp8", {}),
    "mistral": ("fp8_block", WIDE),
    "qwen3_moe": ("fp8", {}),
}


def load(folder, scheme, **parallel):
    placing = {"distributed_config": DistributedConfig(**parallel)} if parallel else {}
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=bimetal.BimetalConfig(scheme), **placing)


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    torch.distributed.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
    for name, (scheme, _) in CASES.items():
        whole, expected = load(folder / name, scheme), output(tiny(name, **CASES[name][1]))
        has_experts_apart = "moe" in name and hasattr(DistributedConfig, "ep_size")  # or each is cut in two
        sizes = {"tp_size": 2} | ({"ep_size": 2} if has_experts_apart else {"tp_plan": "auto"})
        model = load(folder / name, scheme, **sizes)
        weights = [each for each in model.parameters() if each.itemsize == 1]
        assert all(2 * each.to_local().numel() == each.numel() for each in weights)
        assert distance(output(model), expected) < 1.2 * distance(output(whole), expected)
        print(f"{name} agrees\n" * rank, end="", flush=True)
        if "moe" in name and not has_experts_apart:
            continue  # torch 2.11 cannot gather the two halves of a gated weight, in floats either

        bimetal.save_pretrained(model, folder / name / "saved")
        torch.distributed.barrier()
        for key, tensor in load(folder / name / "saved", None).state_dict().items():
            assert_same_bits(tensor, whole.state_dict()[key])
        assert_same_bits(output(load(folder / name / "saved", None, **sizes)), output(model))
    with pytest.raises(ValueError, match=r"down_proj.weight is cut to \[128, 64\]; with block scales"):
        load(folder / "llama", "fp8_block", tp_size=2)


def main(folder):
    torch.set_num_threads(1)
    for name, (_, changes) in CASES.items():
        tiny(name, **changes).save_pretrained(folder / name)
    bimetal.BimetalConfig()  # both ranks inherit its imports
    torch.multiprocessing.start_processes(run_rank, (folder,), nprocs=2, start_method="fork")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
