"""Traffic between lanes, memory instructions and FP8 conversions, against torch."""

import pytest
import torch
from hip import hip

from tests import emulator

from .harness import HERE, LANES, HipError, check, compile_hip, disassemble, launch, loaded, ordered, random_integers

SOURCE = (HERE / "lanes.hip").read_text()


@pytest.fixture(params=emulator.TARGETS)
def target(request):
    return request.param


@pytest.fixture
def module(target):
    with loaded(compile_hip(SOURCE, target), target) as module:
        yield module


def test_exchange(module, target):
    values, out = random_integers(64, dtype=torch.int32), torch.zeros(64, 12, dtype=torch.int32)
    launch(module, "exchange", values, out)

    rows, waves, lane = values.view(4, 16), values.view(-1, LANES[target]), torch.arange(64)
    expected = [
        values[lane ^ 21],
        values[lane ^ 9],
        values.view(-1, 4).flip(1),
        values.view(-1, 2).flip(1),
        torch.nn.functional.pad(rows[:, :-3], (3, 0), value=-1),
        torch.nn.functional.pad(rows[:, 2:], (0, 2)),
        rows.roll(5, 1),
        rows.flip(1),
        torch.where(lane // 4 % 2 == 0, values.view(-1, 8).flip(1).flatten(), -1),
        waves[:, 7:8].expand_as(waves),
        lane % LANES[target],
        (waves > 0).sum(1, keepdim=True).expand_as(waves),
    ]
    assert out.T.tolist() == [column.flatten().tolist() for column in expected]


def test_every_width_through_global_memory_and_lds(module):
    for width in (1, 2, 4, 8, 12, 16):
        values = random_integers(256, width, dtype=torch.uint8)
        out = torch.zeros_like(values)
        launch(module, f"reverse{width}", values, out, block=(256, 1, 1), lds=256 * width)
        assert torch.equal(out, values.flip(0))


@pytest.mark.parametrize(("target", "width"), [("gfx90a", 4), ("gfx942", 4), ("gfx950", 16)])
def test_direct_to_lds_loads(module, width):
    values = random_integers(128, width, dtype=torch.uint8)
    out = torch.zeros_like(values)
    launch(module, "reverse_direct", values, out, 1, block=(128, 1, 1))
    assert torch.equal(out, values.flip(0))
    with pytest.raises(HipError, match="LDS race"):
        launch(module, "reverse_direct", values, out, 0, block=(128, 1, 1))


def test_half_register_loads(module):
    values = random_integers(2, 64, dtype=torch.int8)
    pairs, sums = torch.zeros(64, 2, dtype=torch.int16), torch.zeros(64, dtype=torch.int16)
    launch(module, "gather_halves", values, pairs, sums)
    assert pairs.tolist() == values.T.tolist()
    assert sums.tolist() == values.sum(0).tolist()


def test_atomics_under_every_order(module):
    groups = 20
    values = random_integers(groups, 128, dtype=torch.int16).int()
    last = {}
    for order, seed in [("forward", 0), ("reverse", 0), *(("shuffled", seed) for seed in range(6))]:
        slices, totals = torch.zeros(groups, dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
        with ordered(order, seed):
            launch(module, "last_arriver", values, slices, totals, groups, grid=(groups, 1, 1), block=(128, 1, 1))
        assert totals[:3].tolist() == [groups, values.max(), values.sum()]
        last.setdefault(order, set()).add(int(totals[3]))
    assert last["forward"] == {groups - 1}
    assert last["reverse"] == {0}
    assert len(last["shuffled"]) > 2


def test_scratch(module):
    values, out = random_integers(96, 100, dtype=torch.int16).int(), torch.zeros(96, dtype=torch.int32)
    launch(module, "private_array", values, out, block=(96, 1, 1))
    values += torch.eye(96, 100, dtype=torch.int32)
    assert torch.equal(out, values.diagonal() + values.flip(1).diagonal() + values[:, 0])


@pytest.mark.parametrize("use_lds", [0, 1])
def test_flat_pointers(module, use_lds):
    values = random_integers(64, dtype=torch.int32)
    staging, out = torch.zeros_like(values), torch.zeros_like(values)
    launch(module, "either_memory", values, staging, out, use_lds)
    assert torch.equal(out, values.flip(0))
    assert torch.equal(staging, values * (1 - use_lds))


def test_module_variables(module):
    address, size = check(hip.hipModuleGetGlobal(module, b"table"))
    table, out = torch.zeros(4, dtype=torch.int32), torch.zeros(64, dtype=torch.int32)
    check(hip.hipMemcpy(table.data_ptr(), address, size, hip.hipMemcpyKind.hipMemcpyDeviceToHost))
    assert table.tolist() == [2, 3, 5, 7]

    table = random_integers(4, dtype=torch.int32)
    check(hip.hipMemcpy(address, table.data_ptr(), size, hip.hipMemcpyKind.hipMemcpyHostToDevice))
    launch(module, "look_up", out)
    assert torch.equal(out, table.repeat(16))


def test_transcendental_functions(module):
    x, out = torch.randn(64, generator=torch.Generator().manual_seed(0)) * 4, torch.zeros(64)
    launch(module, "transcendental", x, out)
    x = x.double()
    torch.testing.assert_close(out, (1 / (1 + x.exp2()) + x.exp() + (x * x).log2()).float())


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1201"])
def test_fp8_conversions(module, target):
    dtype = torch.float8_e4m3fnuz if target == "gfx942" else torch.float8_e4m3fn
    every_bf16 = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16).float()  # with every FP8 value and tie
    x = torch.cat([every_bf16, every_bf16 * (1 + 2**-23)])
    x = torch.where(x.abs() <= torch.finfo(dtype).max, x, 0)
    packed, out = torch.zeros(len(x), dtype=torch.uint8), torch.zeros_like(x)
    launch(module, "fp8_round_trip", x, packed, out, grid=(len(x) // 256, 1, 1))
    assert torch.equal(packed, x.to(dtype).view(torch.uint8))
    assert torch.equal(out, x.to(dtype).float())


@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx950"])
def test_register_indexing(module, target):
    assert "s_set_gpr_idx_on" in disassemble(compile_hip(SOURCE, target))
    values, out = random_integers(2, 64, 32, dtype=torch.int16).int(), torch.zeros(64, dtype=torch.int32)
    for index in (0, 5, 31):
        launch(module, "pick", values, out, index)
        assert torch.equal(out, values[:, :, [0, index]].sum((0, 2), dtype=torch.int32))
