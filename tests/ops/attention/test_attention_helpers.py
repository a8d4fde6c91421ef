"""populate_rng_state, num_segments and the version queries."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import bimetal
from bimetal import AttentionBackend
from bimetal.backends.targets import find_target
from bimetal.ops.core.op import all_kernels
from tests.support import Guarded

SEED = -0x123456789ABCDEF


@pytest.fixture(autouse=True)
def _fresh_offset():
    bimetal.set_rng_offset(0)
    yield
    bimetal.set_rng_offset(0)


def int64(values, backend):
    return torch.tensor(values, dtype=torch.int64, device=backend.device)


def draw(backend, *arguments, **keywords):
    state = Guarded((2,), torch.int64, backend.device)
    assert bimetal.populate_rng_state(state.tensor, int64([SEED, 5], backend), *arguments, **keywords) is state.tensor
    seed, offset = state.check().tolist()
    assert seed == SEED
    return offset


def test_each_backend_advances_the_offset_by_its_own_rule(backend):
    assert draw(backend, 4096, 4096, AttentionBackend.F16_ARBITRARY_SEQLEN) == 0
    assert draw(backend, 512, 512, AttentionBackend.F16_MAX512_SEQLEN) == 16
    assert draw(backend, 3, 43, AttentionBackend.FP8) == 16 + 2048
    assert draw(backend, 2**20, 2**20, 2) == 16 + 2048 + 2
    assert draw(backend, 0, 7, 0) == bimetal.get_rng_offset() == 16 + 2048 + 2 + 2**33


def test_the_offset_can_be_restored(backend):
    bimetal.set_rng_offset(2**62 + 1)
    assert [draw(backend, 1, 1, 1), draw(backend, 1, 1, 1)] == [2**62 + 1, 2**62 + 17]
    bimetal.set_rng_offset(2**63 - 2)
    with pytest.raises(OverflowError, match="cannot advance by 16"):
        draw(backend, 1, 1, 1)
    with pytest.raises(ValueError, match="offset is -1"):
        bimetal.set_rng_offset(-1)


def test_each_thread_has_its_own_offset(backend):
    bimetal.set_rng_offset(1000)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: [draw(backend, 1, 1, 1) for _ in range(3)]).result() == [0, 16, 32]
    assert draw(backend, 1, 1, 1) == 1000


def test_an_offset_on_the_device_replaces_the_threads(backend):
    offset = int64([2**40], backend)
    assert [draw(backend, 128, 3, 0, offset=offset) for _ in range(2)] == [2**40, 2**40 + 3]
    assert (offset.item(), bimetal.get_rng_offset()) == (2**40 + 6, 0)


def test_a_strided_rng_state(backend):
    states = int64([[1, 2], [3, 4]], backend)
    bimetal.populate_rng_state(states[:, 1], int64(SEED, backend), 1, 1, 1, offset=int64(9, backend))
    assert states.tolist() == [[1, SEED], [3, 9]]


def test_a_refused_call_writes_nothing_and_uses_no_offset(backend):
    state, seed = Guarded((2,), torch.int64, backend.device), int64([1, 2], backend)
    good = {"rng_state": state.tensor, "seed": seed, "q_max_seqlen": 8, "kv_max_seqlen": 8, "backend": 1}
    for change, error, message in [
        ({"rng_state": state.tensor[:1]}, ValueError, r"rng_state has shape \[1\]; it must be \[2\]"),
        ({"rng_state": state.tensor.view(torch.int32)}, TypeError, "rng_state's dtype is int32"),
        ({"seed": 7}, TypeError, "seed is int; it must be a tensor"),
        ({"seed": seed[:0]}, ValueError, r"seed has shape \[0\]"),
        ({"seed": seed.to("meta")}, ValueError, "seed is on meta"),
        ({"seed": state.tensor}, ValueError, "rng_state shares memory with seed"),
        ({"q_max_seqlen": -1}, ValueError, "q_max_seqlen is -1"),
        ({"backend": -1}, ValueError, r"backend is -1; .* FP8 \(2\)"),
        ({"offset": seed}, ValueError, r"offset has shape \[2\]"),
        ({"offset": seed[:1]}, ValueError, "offset shares memory with seed"),
    ]:
        with pytest.raises(error, match=message):
            bimetal.populate_rng_state(**good | change)
    assert state.is_untouched()
    assert bimetal.get_rng_offset() == 0


@pytest.mark.needs("hardware")
def test_a_replayed_graph_never_repeats_an_offset(backend):
    state, seed, offset = int64([0, 0], backend), int64([SEED], backend), int64([5], backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="pass offset"):
            bimetal.populate_rng_state(state, seed, 8, 8, 1)
        bimetal.populate_rng_state(state, seed, 8, 8, 1, offset=offset)
    for replay in range(3):
        graph.replay()
        assert state.tolist() == [SEED, 5 + 16 * replay]
    assert bimetal.get_rng_offset() == 0


@pytest.mark.parametrize("length", [0, 1, 255, 257, 5000])
def test_num_segments(backend, length):
    values = torch.randint(-2, 3, (length,), dtype=torch.int32) * (2**30 - 1)
    expected = sum(value > 0 for value in values.tolist())
    count = bimetal.num_segments(values.to(backend.device))
    assert (type(count), count) == (int, expected)
    count = bimetal.num_segments_on_device(values.to(backend.device))
    assert (count.shape, count.dtype, count.device, count.item()) == ((), torch.int32, backend.device, expected)


def test_num_segments_of_views(backend):
    values = torch.randint(-2, 3, (40, 30), dtype=torch.int32).to(backend.device)
    for view in (values, values[:, 3], values[:, 1:], values.T, values[:1].expand(3, 30), values[2, 2]):
        assert bimetal.num_segments(view) == sum(value > 0 for value in view.flatten().tolist())
    with pytest.raises(TypeError, match="cu_seqlens's dtype is int64; it must be int32"):
        bimetal.num_segments(values.long())


@pytest.mark.needs("hardware")
def test_num_segments_in_a_graph(backend):
    values = torch.zeros(8, dtype=torch.int32, device=backend.device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="use num_segments_on_device"):
            bimetal.num_segments(values)
        count = bimetal.num_segments_on_device(values)
    for segments in (3, 7):
        values[:segments] = 4
        graph.replay()
        assert count.item() == segments


@pytest.mark.needs("native")
def test_as_torch_ops(backend):
    state, seed, offset = int64([0, 0], backend), int64([SEED], backend), int64([5], backend)
    cu_seqlens = int64([0, 3, 9, -1], backend).int()
    torch.library.opcheck(torch.ops.bimetal.populate_rng_state, (state, seed, 8, 8, 1))
    torch.library.opcheck(torch.ops.bimetal.populate_rng_state, (state, seed, 8, 8, 1, offset))
    torch.library.opcheck(torch.ops.bimetal.num_segments, (cu_seqlens,))

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(offset):
        bimetal.populate_rng_state(state, seed, 16, 16, AttentionBackend.FP8, offset=offset)
        return state[1] + bimetal.num_segments_on_device(cu_seqlens)

    bimetal.set_rng_offset(100)
    assert [step(None).item() for _ in range(3)] == [102, 104, 106]
    assert [step(offset).item() for _ in range(3)] == [7, 9, 11]


@pytest.mark.parametrize(
    ("cuda", "hip", "expected"),
    [("12.8", None, 12080), ("13.0", None, 13000), (None, "6.3.42131-fa1d09cbd", 60342131), (None, None, None)],
)
def test_runtime_version(monkeypatch, cuda, hip, expected):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert bimetal.runtime_version() == expected


def test_cudnn_version():
    version = bimetal.cudnn_version()
    assert version > 1000 if torch.backends.cudnn.is_available() else version is None


def test_compute_capability(backend):
    if backend.gpu is None:
        with pytest.raises(bimetal.BackendError, match="needs a GPU"):
            bimetal.compute_capability("cpu")
    elif backend.is_emulated:
        expected = {"gfx90a": 90, "gfx942": 94, "gfx950": 95, "gfx1100": 110, "gfx1201": 120}[backend.name]
        assert bimetal.compute_capability(backend.device) == expected
    else:
        major, minor = torch.cuda.get_device_capability(0)
        assert {bimetal.compute_capability(device) for device in (None, 0, "cuda", "cuda:0")} == {10 * major + minor}
    with pytest.raises(ValueError, match="device is 99"):
        bimetal.compute_capability(99)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_the_kernels_compile_for_nvidia(target):
    for kernel in (kernel for kernel in all_kernels(find_target(target), ()) if kernel.path.startswith("attention/")):
        assert kernel.name.encode() in kernel.compile(find_target(target))
