"""Tensors and numbers that no kernel can be given as they are, as every argument of every op."""

import inspect
from unittest import mock

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import bimetal
from bimetal.backends.targets import find_target
from bimetal.ops.gemm import launch
from bimetal.ops.gemm.problem import Operands, Options, describe
from bimetal.ops.gemm.shuffled import gemm_shuffled
from bimetal.ops.quantize.zero_point import quantize_with_zero_point
from tests.support import FP8, assert_gemm, assert_same_bits, random_problem


def calls(device):
    """Each op with fresh arguments, by name."""
    torch.manual_seed(0)
    a, b, a_scale, b_scale = random_problem(4, 32, 64, torch.int8, device)

    def new(*shape, dtype=torch.float32):
        return (3 * torch.rand(shape) + 1).to(device, dtype)

    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    by_32, by_16 = (bimetal.shuffle_weight(b, (rows, 16)).clone() for rows in (32, 16))
    extras = {"out": new(4, 32), "out_scale": new(1), "a_zero_point": new(4, dtype=torch.int32)}
    lengths = integers(0, 0), integers(1, 1), integers(1, 1), integers(0, 1)
    ids, of_moe = integers([0], [3], [1], [3]), {"out": new(4, 16), "expert_map": integers(1, 0, -1, 2)}
    of_moe |= {"up_bias": new(4, 32), "down_bias": new(4, 16), "up_input_scale": new(1), "down_input_scale": new(1)}
    state, seed, offset = (new(size, dtype=torch.int64) for size in (2, 1, 1))
    for op, arguments, keywords in (
        (bimetal.gemm, (a, b, a_scale, b_scale, new(32)), extras),
        (gemm_shuffled, (a, by_16, a_scale, b_scale, new(32), torch.float32), {}),
        (bimetal.gemm_a8w8_asm, (a, by_32, a_scale, b_scale, new(4, 32), new(32)), {}),
        (bimetal.linear, (new(4, 64), b, b_scale, new(32)), {"input_scale": new(1)}),
        (bimetal.quantize, (new(4, 64), torch.int8, "token", new(4, 1)), {}),
        (bimetal.gated_gemm, (a, b, a_scale, b_scale, new(32)), {"out": new(4, 16), "out_scale": new(1)}),
        (bimetal.gated_gemm_quantize, (a, b, a_scale, b_scale, new(32)), {}),
        (bimetal.rms_norm_quantize, (new(4, 64), new(64)), {"scale": new(1), "residual": new(4, 64)}),
        (bimetal.gated_quantize, (new(4, 64),), {"scale": new(1)}),
        (
            bimetal.grouped_gemm,
            (a, b.view(2, 16, 64), a_scale, new(2), integers(1, 4), new(2, 16)),
            {"out": new(4, 16)},
        ),
        (bimetal.moe, (new(4, 16), b.view(4, 32, 16), new(4), b[:16].view(4, 16, 16), new(4), ids, new(4, 1)), of_moe),
        (bimetal.quantize_asymmetric, (new(4, 64),), {}),
        (quantize_with_zero_point, (new(4, 64), new(1), integers(3)), {}),
        (bimetal.shuffle_weight, (b,), {}),
        (bimetal.merge_prefill_decode_output, (new(2, 8), new(2, 8), *lengths, 1, 8, 1), {}),
        (bimetal.populate_rng_state, (state, seed, 9, 9, 2), {"offset": offset}),
        (bimetal.num_segments_on_device, (integers(0, 3, 4),), {}),
    ):
        yield op, inspect.signature(op).bind(*arguments, **keywords).arguments


def with_each_tensor_changed(device, change):
    """Gives the argument's name, the call with it changed, and the usual result. That call has left its plan behind."""
    for op, given in calls(device):
        for name in [name for name, value in given.items() if isinstance(value, torch.Tensor)]:
            usual, changed = ({k: v.clone() if torch.is_tensor(v) else v for k, v in given.items()} for _ in range(2))
            changed[name] = change(changed[name])
            print(op.__name__, name)
            yield name, lambda op=op, changed=changed: op(**changed), first(op(**usual))


def first(result):
    result = result[0] if isinstance(result, tuple) else result
    return result.wait() if isinstance(result, AsyncCollectiveTensor) else result


def test_the_result_of_a_collective(backend):
    def wrapped(tensor):
        result = AsyncCollectiveTensor(tensor)
        result.completed = True
        return result

    for _, call, expected in with_each_tensor_changed(backend.device, wrapped):
        assert_same_bits(first(call()), expected)


@pytest.mark.needs("native")
def test_a_dtensor(backend, request):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Replicate, Shard

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, backend.device.type)

    def placed(placement):
        return lambda tensor: DTensor.from_local(tensor, mesh, [placement])

    for _, call, expected in with_each_tensor_changed(backend.device, placed(Replicate())):
        assert_same_bits(first(call()), expected)
    for _, call, _ in with_each_tensor_changed(backend.device, placed(Shard(0))):
        with pytest.raises(ValueError, match=r"is a DTensor in .*to_local"):
            call()


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (freed, ValueError, "needs .* bytes of storage, and has 0"),
        (lambda tensor: tensor.to_sparse(), TypeError, "is a torch.sparse_coo tensor"),
        (lambda tensor: torch.nested.nested_tensor([tensor]), TypeError, "is a nested tensor"),
    ],
    ids=["freed", "sparse", "nested"],
)
def test_a_tensor_without_strided_memory_is_named(backend, change, error, message):
    for name, call, _ in with_each_tensor_changed(backend.device, change):
        with pytest.raises(error, match=f"^{name} {message}"):
            call()


@pytest.mark.needs("native")
def test_one_tensor_on_the_meta_device(backend):
    for _, call, expected in with_each_tensor_changed(backend.device, lambda tensor: tensor.to("meta")):
        if sum(map(torch.is_tensor, call.__defaults__[1].values())) == 1:
            assert first(call()).shape == expected.shape
        else:
            with pytest.raises(ValueError, match="meta"):
                call()


@pytest.mark.parametrize("value", [1e-50, 1e39])
def test_a_number_that_float32_cannot_hold(backend, value):
    a, b, *_ = random_problem(4, 32, 64, torch.int8, backend.device)
    x, out = a.float(), torch.zeros(4, 32, device=backend.device)
    numbers = {"a_scale": 0.5, "b_scale": 0.5, "out_scale": 0.5, "alpha": 0.5, "beta": 0.5}
    for op, fixed, sound in (
        (bimetal.gemm, {"a": a, "b": b, "out": out}, numbers),
        (bimetal.quantize, {"x": x}, {"scale": 0.5}),
        (bimetal.gated_gemm, {"a": a, "b": b}, {"a_scale": 0.5, "b_scale": 0.5, "out_scale": 0.5}),
        (bimetal.gated_gemm_quantize, {"a": a, "b": b}, {"a_scale": 0.5, "b_scale": 0.5}),
        (bimetal.rms_norm_quantize, {"x": x, "weight": x[0]}, {"eps": 0.5, "scale": 0.5, "weight_offset": 0.5}),
        (bimetal.gated_quantize, {"x": x}, {"scale": 0.5}),
        (bimetal.linear, {"x": x, "weight": b}, {"weight_scale": 0.5, "input_scale": 0.5}),
    ):
        op(**fixed, **sound)
        before = out.clone()
        for name in sound:
            with pytest.raises(ValueError, match=f"{name.removeprefix('input_')} is 1e.*float32's range"):
                op(**fixed, **sound | {name: value})
        assert torch.equal(out, before)


def test_text_is_no_flag():
    with pytest.raises(TypeError, match="fast_accum is 'no'; it must be True or False"):
        bimetal.gemm(*random_problem(4, 32, 64, FP8), fast_accum="no")
    with pytest.raises(TypeError, match="asymmetric is 'no'"):
        bimetal.nn.Scheme(torch.int8, asymmetric="no")


@pytest.mark.needs("fp8")
@pytest.mark.parametrize(("n", "k"), [(0, 256), (0, 64), (200, 0), (0, 0)])
def test_linear_takes_the_block_scales_of_an_empty_weight(backend, n, k):
    weight, scale = bimetal.quantize(torch.empty(n, k, device=backend.device), FP8, "block")
    bias = torch.randn(n, device=backend.device)
    assert torch.equal(bimetal.linear(torch.ones(3, k, device=backend.device), weight, scale, bias), bias.expand(3, n))


def test_hoppers_persistent_grid_takes_more_tiles_than_a_launch_has_blocks(monkeypatch):
    """The kernel would have 2^24 tiles of 256 threads. Only the plan is made."""
    a, b = (torch.zeros(1, 16, dtype=torch.int8).expand(rows, 16) for rows in (2**16, 2**17))
    config = "{loop: wgmma, m: 16, n: 32, k: 256, warps_m: 4, warps_n: 1, stages: 8}"
    problem = describe(operands := Operands(a, b, 1.0, 1.0), Options(config=config))
    gpu, strides = mock.Mock(target=find_target("sm_90a")), {"a": (0, 16, 1), "b": (0, 16, 1), "out": (0, 2**17, 1)}
    monkeypatch.setattr(launch, "load_kernel", lambda *_: gpu.function)
    launch.gemm_launcher(problem, gpu, operands, strides)
    args, geometry = gpu.function.prepare.call_args[0]
    assert (args.work_count, geometry.grid) == (2**24, (132, 1, 1))


@pytest.mark.needs("hardware")
def test_a_split_is_lowered_to_the_largest_cluster_that_the_driver_allows(backend, monkeypatch):
    if not backend.gpu.target.is_hopper:
        pytest.skip("needs a Hopper GPU")
    problem, answers, ask = random_problem(4, 64, 8192, torch.int8, backend.device), [], backend.gpu.largest_cluster
    prepared = mock.Mock(wraps=backend.gpu.prepare_launch)
    monkeypatch.setattr(backend.gpu, "prepare_launch", prepared)
    monkeypatch.setattr(backend.gpu, "largest_cluster", lambda *given: answers.append(ask(*given)) or 3)
    config = bimetal.TileConfig("wgmma", 16, 32, 256, 4, 1, 8, split_k=8)
    assert_gemm(bimetal.gemm(*problem, config=config), *problem)
    assert prepared.call_args[0][2].cluster == 3
    assert answers == [8] or backend.gpu.target.processors < 100
