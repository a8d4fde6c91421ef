"""The earlier gemm_a8w8_asm: on our kernel on every backend, and on AITER's own objects on an emulated gfx942."""

import shutil
from typing import NamedTuple

import pytest
import torch

import bimetal
from bimetal.backends.amd.aiter_manifest import SHIPPED
from bimetal.backends.targets import find_target
from bimetal.backends.yaml_files import FileError
from bimetal.cli import main
from bimetal.tiles.aiter import AiterCall, Request, select_object
from tests import emulator
from tests.emulator.aiter_objects import hsa_folder
from tests.support import Guarded, assert_gemm, assert_same_bits, embedded, random_operand, random_problem

BF16 = torch.bfloat16
OWN_KERNEL, M128 = "gemm", "gemm_kernel_func"
I8GEMM = {tile_m: f"_ZN5aiter42I8gemm_bf16_perTokenI8_BpreShuffle_{tile_m}x128E" for tile_m in (128, 192)}


class Call:
    """Arguments as AITER documents them. A test may replace any in `arguments` before it runs the call."""

    def __init__(self, m, n, k, device="cpu", pad_a=0, pad_b=0, pad_c=0, out_dtype=BF16, offset=0, **settings):
        a, self.weight, a_scale, b_scale = random_problem(m, n, k, torch.int8, device)
        padded = torch.cat([self.weight, random_operand((n, pad_b), torch.int8, device)], 1)
        self.out = Guarded((m, n), out_dtype, device, pad_c, offset)
        self.arguments = {
            "A": embedded(a, pad_a),
            "B": bimetal.shuffle_weight(padded, (32, 16)),
            "A_scale": a_scale,
            "B_scale": b_scale[None],
            "out": self.out.tensor,
            "bias": torch.randn(1, n).to(device),
            "pad_a": pad_a,
            "pad_b": pad_b,
            "pad_c": pad_c,
            **settings,
        }

    def changed(self, **changes):
        self.arguments |= {name: change(self.arguments[name]) for name, change in changes.items()}
        return self

    def run(self):
        assert bimetal.gemm_a8w8_asm(**self.arguments) is self.out.tensor
        return self

    def _operands(self):
        return self.arguments["A"], self.weight, *(self.arguments[name] for name in ("A_scale", "B_scale", "bias"))

    def assert_our_bits(self):
        assert_gemm(self.out.check(), *self._operands())

    def assert_aiters_result(self):
        a, weight, a_scale, b_scale, bias = self._operands()
        slices, bias = 1 << self.arguments.get("splitK", 0), torch.zeros(()) if bias is None else bias
        parts = [(x.long() @ w.long().T) for x, w in zip(a.chunk(slices, 1), weight.chunk(slices, 1), strict=True)]
        exact = sum(parts).float() * a_scale.view(-1, 1) * b_scale.view(-1) + bias
        if slices == 1:
            ties_away = ((exact.view(torch.int32) + 0x8000) >> 16).to(torch.int16).view(BF16)
            assert_same_bits(self.out.check(), ties_away)
        else:
            # Each slice is rounded to bfloat16, and so is each sum of slices, which is no larger than `reach`.
            reach = sum(part.abs() for part in parts) * a_scale.view(-1, 1) * b_scale.view(-1) + bias.abs()
            error = self.out.check() - exact
            assert (error.abs() <= ((1 + 2**-8) ** slices - 1) * reach).all()
            assert error.norm() <= 2**-9 * (2 + slices) ** 0.5 * exact.norm()


@pytest.fixture(autouse=True)
def _no_objects(monkeypatch, tmp_path):
    """Whatever is installed on this machine."""
    monkeypatch.setenv("AITER_ASM_DIR", str(tmp_path))
    monkeypatch.delenv("BIMETAL_AITER_MANIFEST", raising=False)


# Our kernel.


def test_any_m_and_any_shape_that_can_be_shuffled(backend):
    for shape in [(1, 32, 32), (5, 96, 160), (16, 128, 1024), (130, 160, 384)]:
        Call(*shape, backend.device).run().assert_our_bits()


@pytest.mark.needs("hardware")
@pytest.mark.parametrize("m", [1, 40, 200, 1100, 4096])
def test_a_models_shapes(backend, m):
    Call(m, 4096, 1024, backend.device, pad_b=64).run().assert_our_bits()


def test_pads(backend):
    for k, pad_a, pad_b, pad_c in [(160, 16, 32, 8), (160, 3, 64, 1), (144, 0, 16, 0), (137, 7, 23, 0)]:
        Call(5, 96, k, backend.device, pad_a, pad_b, pad_c).run().assert_our_bits()


def test_hints_change_no_bits(backend):
    for settings in [{"splitK": 1}, {"splitK": 6}, {"sub_m": 64, "sub_n": 256}]:
        Call(5, 96, 160, backend.device, **settings).run().assert_our_bits()


def test_empty_problems(backend):
    for shape in [(0, 96, 160), (5, 0, 160), (5, 96, 0)]:
        call = Call(*shape, backend.device).run()
        assert_same_bits(call.out.check(), call.arguments["bias"].to(BF16).expand(shape[:2]))


def transposed(matrix):
    return matrix.T.contiguous().T


UNUSUAL = {
    "A at an odd byte": {"A": lambda a: embedded(a, offset=1)},
    "A transposed": {"A": transposed},
    "A expanded": {"A": lambda a: a[:1].expand(a.shape)},
    "B at an odd byte": {"B": lambda b: embedded(b, offset=1)},
    "B with padded rows": {"B": lambda b: embedded(b, pad=32)},
    "B transposed": {"B": transposed},
    "one scale each": {"A_scale": lambda scale: scale[0], "B_scale": lambda scale: scale[0, 0]},
    "strided scales": {"A_scale": lambda scale: embedded(scale, pad=1)},
    "16-bit scales": {"B_scale": lambda scale: scale.half()},
    "16-bit bias": {"bias": lambda bias: bias.to(BF16)},
}


def test_unusual_arguments(backend):
    for changes in [*UNUSUAL.values(), {"bias": lambda _: None}]:
        for pad_b in (0, 32):
            Call(5, 96, 160, backend.device, pad_b=pad_b).changed(**changes).run().assert_our_bits()
    for out_dtype in (torch.float16, torch.float32):
        Call(5, 96, 160, backend.device, out_dtype=out_dtype, offset=1).run().assert_our_bits()


def test_bad_arguments_are_named_and_nothing_is_written(backend):
    call = Call(4, 64, 64, backend.device)
    a, b, a_scale, _, out, bias = list(call.arguments.values())[:6]
    by_aiter = b.clone()
    by_aiter.aiter_shuffle_layout = (16, 16)
    for change, error, message in [
        ({"B": bimetal.shuffle_weight(call.weight)}, ValueError, r"B was shuffled with layout \(16, 16\).*\(32, 16\)"),
        ({"B": by_aiter}, ValueError, r"B was shuffled with layout \(16, 16\)"),
        ({"A": a.float()}, TypeError, "A's dtype is float32; it must be int8"),
        ({"A": a[None]}, ValueError, r"A has shape \[1, 4, 64\]"),
        ({"A": None}, TypeError, "A is NoneType"),
        ({"A": a[:, :1].expand(4, 2**17)}, ValueError, "K is 131072"),
        ({"B": b.to("meta")}, ValueError, "B is on meta"),
        ({"B": b[:48], "out": out[:, :48], "B_scale": a_scale[0], "bias": None}, ValueError, "B .* of 32 rows"),
        ({"pad_b": 32}, ValueError, r"B has shape \[64, 64\]; it must be \[N, K \+ pad_b\]"),
        ({"pad_a": 16}, ValueError, "pad_a is 16, but the rows of A are 64 apart"),
        ({"pad_c": 8}, ValueError, "pad_c is 8, but the rows of out are 64 apart"),
        ({"splitK": -1}, ValueError, "splitK is -1"),
        ({"sub_m": None}, TypeError, "sub_m is NoneType"),
        ({"A_scale": a_scale[:3]}, ValueError, r"A_scale has shape \[3, 1\]"),
        ({"B_scale": 0.5}, TypeError, "B_scale is float"),
        ({"bias": bias[:, :5]}, ValueError, r"bias has shape \[1, 5\]"),
        ({"out": out[:3]}, ValueError, r"out has shape \[3, 64\]; it must be \[4, 64\]"),
        ({"out": out.view(torch.int16)}, TypeError, "out's dtype is int16"),
        ({"A": out.view(torch.int8)[:, :64]}, ValueError, "out shares memory with A"),
    ]:
        with pytest.raises(error, match=message):
            bimetal.gemm_a8w8_asm(**call.arguments | change)
    assert call.out.is_untouched()


@pytest.mark.needs("native")
def test_as_a_torch_op(backend):
    call = Call(5, 96, 160, backend.device, pad_b=32)
    compiled = torch.compile(bimetal.gemm_a8w8_asm, backend="aot_eager", fullgraph=True)
    compiled(**call.arguments)
    call.assert_our_bits()
    a, b, a_scale, b_scale, out, bias = (tensor.clone() for tensor in list(call.arguments.values())[:6])
    torch.library.opcheck(torch.ops.bimetal.gemm_a8w8_asm, (a, b, a_scale, b_scale, out, bias, 128, 128, 0, 32))


@pytest.mark.needs("hardware")
def test_in_a_graph(backend):
    call = Call(4, 256, 4096, backend.device, splitK=2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call.run()
    for _ in range(2):
        call.arguments["A"].copy_(random_operand((4, 4096), torch.int8))
        graph.replay()
        call.assert_our_bits()


# AITER's objects.


class Object(NamedTuple):
    symbol: str
    sub_m: int


OBJECTS = {
    "m128": Object(M128, 128),
    "128x128": Object(I8GEMM[128], 128),
    "192x128": Object(I8GEMM[192], 192),
}


@pytest.fixture
def objects(tmp_path):
    """A copy of AITER's hsa/gfx942, which an emulated gfx942 finds."""
    from tests.emulated_gpu import emulated_gpu

    folder = shutil.copytree(hsa_folder() / "gfx942", tmp_path / "gfx942")
    torch.manual_seed(0)
    with emulated_gpu("gfx942"), emulator.ignoring_lds_races():
        emulator.take_launches()
        yield folder
    emulator.set_order()


@pytest.fixture(params=OBJECTS)
def chosen(request, objects):
    if request.param == "128x128":  # it comes after the m128 pair, whose tile it shares
        for path in objects.glob("*.co"):
            path.unlink()
    return OBJECTS[request.param]


def launched():
    return [launch.symbol for launch in emulator.take_launches()]


@pytest.mark.parametrize("order", emulator.ORDERS)
def test_objects_with_and_without_split_k(chosen, order):
    emulator.set_order(order)
    for m, n, k, split_k in [(1, 128, 256, 0), (200, 256, 384, 0), (200, 256, 512, 1), (3, 128, 8192, 5)]:
        Call(m, n, k, sub_m=chosen.sub_m, splitK=split_k).run().assert_aiters_result()
        (launch,) = emulator.take_launches()
        assert (launch.symbol, launch.grid) == (chosen.symbol, (n // 128 << split_k, -(-m // chosen.sub_m), 1))


@pytest.mark.parametrize("split_k", [0, 2])
def test_objects_with_pads_and_without_a_bias(chosen, split_k):
    call = Call(130, 128, 1024, "cpu", 16, 32, 8, sub_m=chosen.sub_m, splitK=split_k)
    call.run().run().assert_aiters_result()
    call.changed(bias=lambda _: None).run().assert_aiters_result()
    assert launched() == [chosen.symbol] * 3


@pytest.mark.parametrize("split_k", [0, 1])
def test_slices_of_128_go_to_the_object_that_does_not_read_past_them(objects, split_k):
    Call(5, 128, 128 << split_k, splitK=split_k).run().assert_aiters_result()
    assert launched() == [I8GEMM[128]]
    shutil.rmtree(objects / "i8gemm")
    bimetal.reload_configs()
    Call(5, 128, 128 << split_k, splitK=split_k).run().assert_our_bits()
    assert launched() == [OWN_KERNEL]


TRAPS = {
    "N is no multiple of 128": lambda: Call(5, 160, 256),
    "K is no multiple of 128": lambda: Call(5, 128, 288),
    "a slice is no multiple of 128": lambda: Call(5, 128, 640, splitK=1),
    "too many slices": lambda: Call(1, 128, 16384, splitK=6),
    "another tile": lambda: Call(5, 128, 256, sub_m=64),
    "float16 out": lambda: Call(5, 128, 256, out_dtype=torch.float16),
    "out at an odd element": lambda: Call(5, 128, 512, offset=1, splitK=1),
    "odd pad_a": lambda: Call(5, 128, 256, pad_a=3),
    "odd pad_c": lambda: Call(5, 128, 256, pad_c=1),
    "rows of 8 MiB": lambda: Call(2, 128, 256, pad_a=2**23 - 256),
    **{name: lambda changes=changes: Call(5, 128, 256).changed(**changes) for name, changes in UNUSUAL.items()},
}


@pytest.mark.parametrize("trap", TRAPS)
def test_what_the_objects_would_get_wrong_runs_on_our_kernel(objects, trap):
    TRAPS[trap]().run().assert_our_bits()
    assert launched() == [OWN_KERNEL]


def test_an_empty_output_launches_nothing(objects):
    assert Call(0, 128, 256).run().out.is_untouched()
    assert launched() == []


@pytest.mark.parametrize(
    ("inside", "outside"),
    [
        ((1, 2**17 - 128, 2**14), (1, 2**17, 2**14)),
        ((2**17 - 128, 128, 2**14), (2**17 - 127, 128, 2**14)),
        ((2**15 - 128, 2**15, 256), (2**15, 2**15, 256)),
    ],
    ids=["B", "A", "out"],
)
def test_tensors_of_2_gib_are_kept_from_the_objects(objects, inside, outside):
    request = Request((32, 16), tile=(128, 128))
    first, second = (
        select_object(AiterCall(*s, (s[2], s[2], 2 * s[1]), request), find_target("gfx942")) for s in (inside, outside)
    )
    assert (first.gemm.symbol, second.gemm) == (M128, None)
    assert any("noSplitK.co: a tensor may span at most" in reason for reason in second.reasons)


def explain(capsys, *arguments):
    assert main(["explain", "--aiter", *arguments]) == 0
    return capsys.readouterr().out


def test_a_file_with_another_hash_is_never_launched(objects, capsys):
    shutil.rmtree(objects / "i8gemm")
    shutil.copy(objects / "gemm_a8w8_m128_splitK.co", objects / "gemm_a8w8_m128_noSplitK.co")
    Call(5, 128, 256).run().assert_our_bits()
    assert launched() == [OWN_KERNEL]
    assert "noSplitK.co does not have the manifest's hash" in explain(capsys, "5", "128", "256", "--arch", "gfx942")


@pytest.mark.parametrize("place", ["the architecture's folder", "an installed wheel", "a checkout"])
def test_where_objects_are_found(objects, monkeypatch, tmp_path, place):
    if place == "the architecture's folder":
        monkeypatch.setenv("AITER_ASM_DIR", f"{objects}/")
    else:
        package = tmp_path / "site" / ("aiter_meta" if place == "an installed wheel" else "aiter")
        shutil.copytree(objects, (package if place == "an installed wheel" else package.parent) / "hsa" / "gfx942")
        package.mkdir(exist_ok=True)
        (package / "__init__.py").write_text("raise ImportError('importing AITER is slow')")
        monkeypatch.syspath_prepend(package.parent)
        monkeypatch.delenv("AITER_ASM_DIR")
    Call(5, 128, 256).run().assert_aiters_result()
    assert launched() == [M128]


def edit_manifest(monkeypatch, tmp_path, old, new):
    assert old in SHIPPED.read_text()
    (path := tmp_path / "manifest.yaml").write_text(SHIPPED.read_text().replace(old, new))
    monkeypatch.setenv("BIMETAL_AITER_MANIFEST", str(path))


def test_a_yaml_edit_adds_an_object(objects, monkeypatch, tmp_path):
    (objects / "gemm_a8w8_m128_noSplitK.co").rename(objects / "mine.co")
    edit_manifest(monkeypatch, tmp_path, "gemm_a8w8_m128_noSplitK.co", "mine.co")
    Call(5, 128, 256).run().assert_aiters_result()
    assert launched() == [M128]


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ("version: 1", "version: 2", FileError, "manifest.yaml:3: version is 2"),
        ("threads:", "thread:", FileError, "manifest.yaml:6: unknown key 'thread'; did you mean 'threads'"),
        ("file: gemm", "file: ../gemm", FileError, "file is '../gemm.*; it must be a path below"),
        ("file: gemm", "file: /gemm", FileError, "file is '/gemm.*; it must be a path below"),
        ("ks: count", "ks: linear", FileError, "ks is 'linear'; it must be log2 or count"),
        ("ldc, ks]", "ldc]", FileError, r"slices is \[2, 32\]; it must be \[1, 1\], since arguments has no ks"),
        ("[c, a,", "[a,", FileError, "arguments is .* it must list"),
        ("ldc, ks]", "ldc, ks, ks]", FileError, "arguments is .* it must list .* once each"),
        ("ldc, ks]", "ldd, ks]", FileError, "arguments is .* and may have bias, lda"),
        ("out_dtype: float16", "out_dtype: half", FileError, "out_dtype is 'half'; it must be bfloat16 or float16"),
        ("order: km", "order: mk", FileError, "a_scale_order is 'mk'; it must be m or km"),
        ("short_last_slice: true", "short_last_slice: 1", FileError, "short_last_slice is 1; it must be true or false"),
        ("[192, 128, 128]", "[192, 0, 128]", FileError, "tile has 0"),
        ("0x1344", "0x1348", bimetal.BackendError, "zeroing_store is 0x1348"),
    ],
)
def test_a_faulty_manifest_is_named(objects, monkeypatch, tmp_path, old, new, error, message):
    edit_manifest(monkeypatch, tmp_path, old, new)
    call = Call(5, 128, 512, splitK=1)
    with pytest.raises(error, match=message):
        call.run()
    assert call.out.is_untouched()


def test_explain_says_what_runs_and_why(objects, capsys):
    text = explain(capsys, "5", "128", "512", "--arch", "gfx942", "--split-k", "1")
    assert "AITER's gemm_a8w8_m128_splitK.co" in text
    assert str(objects) in text
    text = explain(capsys, "5", "160", "512", "--arch", "gfx942")
    assert all(part in text for part in ("bimetal's kernel", "N must be a multiple of 128", "loop: mma"))
    assert "no object for sm_90a" in explain(capsys, "5", "128", "512", "--arch", "sm_90a")
    assert main(["explain", "5", "128", "512", "--split-k", "1"]) == 1
    assert "add --aiter" in capsys.readouterr().err
