"""fuse_ on modules that are written here: what it takes, what it leaves, and what may happen to them afterwards."""

import collections
import copy
import functools
import gc
import io
import logging
import pickle
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import bimetal
from bimetal.nn import Scheme
from tests.support import FP8, assert_same_bits

WIDTH = 256
SCHEMES = ["int8", "fp8", "fp8_block"]


class Scaler(nn.Module):
    """An RMS norm under another name, in Gemma's form."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(WIDTH) / 4)

    def forward(self, x):
        return (x.float() / (x.float().square().mean(-1, keepdim=True) + 3e-4).sqrt() * (1 + self.gain.float())).to(
            x.dtype
        )


class Mixer(nn.Module):
    def __init__(self, sizes=(256, 128, 128)):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(WIDTH, size, bias=index != 1) for index, size in enumerate(sizes))
        self.out = nn.Linear(sizes[0], WIDTH)

    def forward(self, unused=None, tokens=None):
        a, b, c = self.a(tokens), self.b(tokens), self.c(tokens)
        weights = (b.view(-1, 64).mean() + c.tanh().mean(-1, keepdim=True)).view(*tokens.shape[:-1], 1)
        return self.out(a * (1 + weights))


class Mlp(nn.Module):
    def __init__(self, activation=None, inner=384):
        super().__init__()
        self.w1, self.w3, self.w2 = nn.Linear(WIDTH, inner), nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)
        self.f = activation or nn.SiLU()

    def forward(self, x):
        return self.w2(self.f(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, mixer=None, mlp=None, norm=Scaler):
        super().__init__()
        self.first, self.second, self.mixer, self.mlp = norm(), norm(), mixer or Mixer(), mlp or Mlp()

    def forward(self, x):
        residual = x
        x = self.first(x)
        x = residual + self.mixer(tokens=x)
        return x + self.mlp(self.second(x))


ALL_OF_A_BLOCK = [
    "model: first quantizes for a, b, c",
    "model: second quantizes for w1, w3",
    "mixer: a, b, c are one GEMM",
    "mlp: w1, w3 and silu are one gated GEMM, which quantizes for w2",
]


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts.update([op.__name__.partition(".")[0]] * (op.namespace == "bimetal"))
        return op(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def twins(model, scheme="int8"):
    """The model fused, and not."""
    plain = bimetal.quantize_(model, scheme).requires_grad_(False) if scheme else model
    return bimetal.fuse_(copy.deepcopy(plain)), plain


def tokens(model):
    like = next(model.parameters())
    return torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(1)).to(like)


def assert_agree(fused, plain, tolerance=0.004):
    """In float32 they differ by the odd 8-bit rounding; a wrong weight or formula differs by far more."""
    x = tokens(plain)
    actual, expected = (model(x.clone()).float() for model in (fused, plain))
    assert (actual - expected).norm() <= tolerance * expected.norm()


def held_bytes(model):
    steps = [step for module in model.modules() if getattr(module, "_fusion", None) for step in module._fusion.steps]
    owners = [model, *(step.joint for step in steps if hasattr(step, "joint"))]
    storages = [tensor.untyped_storage() for owner in owners for tensor in owner.state_dict(keep_vars=True).values()]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_a_block_is_fused_whole(backend, dtype, caplog):
    for scheme in SCHEMES[:1] if dtype == torch.int8 else SCHEMES[1:]:
        with caplog.at_level(logging.INFO, "bimetal"):
            fused, plain = twins(Block().to(backend.device, torch.bfloat16), scheme)
        assert bimetal.fusions(fused) == ALL_OF_A_BLOCK
        assert all(line in caplog.text and line.partition(": ")[2] in repr(fused) for line in ALL_OF_A_BLOCK)
        assert_agree(fused, plain, 0.02)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_runs_the_fused_ops_and_keeps_its_state(scheme):
    fused, plain = twins(Block(), scheme)
    with Ops() as ops:
        fused(tokens(fused))
    assert ops.counts == {"rms_norm_quantize": 2, "gemm": 3, "quantize": 1, "gated_gemm_quantize": 1}
    assert_agree(fused, plain, 0.004 if scheme == "int8" else 0.01)
    assert list(fused.state_dict()) == list(plain.state_dict())
    for actual, wanted in zip(fused.state_dict().values(), plain.state_dict().values(), strict=True):
        assert_same_bits(actual, wanted)
    assert held_bytes(fused) == held_bytes(plain) + 4 * 128  # the zeros that stand for b's bias
    assert isinstance(fused.mlp, Mlp)
    assert bimetal.fusions(bimetal.fuse_(fused)) == ALL_OF_A_BLOCK


@pytest.mark.parametrize("scheme", ["int8", "fp8_block"])
def test_savers_do_not_take_joined_weights_for_tied_ones(scheme, tmp_path):
    (fused, plain), (other, _) = twins(Block(), scheme), twins(Block(), scheme)
    safetensors.torch.save_model(fused, tmp_path / "block")
    safetensors.torch.load_model(other, tmp_path / "block")
    assert_same_bits(other(tokens(other)), fused(tokens(fused)))
    state = fused.state_dict()
    assert len({tensor.untyped_storage().data_ptr() for tensor in state.values()}) == len(plain.state_dict())
    assert state["mixer.c.weight"].data_ptr() == fused.mixer.c.weight.data_ptr()
    del fused
    assert_same_bits(state["mixer.c.weight"], plain.mixer.c.weight)


def test_each_part_can_still_be_called():
    fused, plain = twins(Block())
    for name in ("first", "mixer.a", "mixer.b", "mlp.w3", "mlp.f"):
        assert_same_bits(*(model.get_submodule(name)(tokens(model)) for model in (fused, plain)))
    assert_same_bits(*(model.mixer(None, tokens(model)) for model in (fused, plain)))
    assert_agree(fused.mlp, plain.mlp, 0.01)


class UpFirst(Mlp):
    def forward(self, x):
        up = self.w3(x)
        gate = self.w1(x)
        gate = functional.gelu(gate, approximate="tanh")
        return self.w2(up * gate)


class Chunked(Mlp):
    def __init__(self):
        super().__init__()
        self.w1 = nn.Linear(WIDTH, 768)

    def forward(self, x):
        gate, up = self.w1(x).chunk(2, dim=-1)
        return self.w2(up * self.f(gate))


class ChunkedBackwards(Chunked):
    def forward(self, x):
        up, gate = self.w1(x).chunk(2, dim=-1)
        return self.w2(up * self.f(gate))


class NoDown(Mlp):
    def forward(self, x):
        return torch.nn.functional.silu(self.w1(x)) * self.w3(x) + 1


class GateUsedTwice(Mlp):
    def forward(self, x):
        gate = self.w1(x)
        return self.w2(self.f(gate) * self.w3(x) + gate)


class AsksForAShape(Mlp):
    def forward(self, x):
        up = self.w3(x)
        return self.w2(self.f(self.w1(x)) * up) / up.shape[-1]


class WritesBetween(Mlp):
    def forward(self, x):
        alias = x.view(-1)
        gate = self.w1(x)
        alias.mul_(2)
        return self.w2(self.f(gate) * self.w3(x))


class PassesOnBetween(Mlp):
    def forward(self, x):
        gate = self.w1(x)
        functional.relu(x, True)
        return self.w2(self.f(gate) * self.w3(x))


class OtherInputs(Mlp):
    def forward(self, x):
        gate = self.w1(x)
        if x.dim() == 3:
            x = x.flip(1)
        return self.w2(self.f(gate) * self.w3(x))


class Sometimes(Mlp):
    def forward(self, x):
        up = self.w3(x)
        return self.w2(self.w1(x) if x.dim() == 2 else up)


@pytest.mark.parametrize(
    ("make", "found"),
    [
        (UpFirst, "w1, w3 and gelu are one gated GEMM, which quantizes for w2"),
        (Chunked, "w1 and silu are one gated GEMM, which quantizes for w2"),
        (NoDown, "w1, w3 and silu are one gated GEMM"),
        (lambda: Mlp(lambda x: x * x.sigmoid()), "w1, w3 and silu are one gated GEMM, which quantizes for w2"),
        (lambda: Mlp(nn.GELU()), "w1, w3 are one GEMM"),
        (lambda: Mlp(lambda x: functional.silu(x).clamp(max=100)), "w1, w3 are one GEMM"),
        (GateUsedTwice, "w1, w3 are one GEMM"),
        (AsksForAShape, "w3, w1 are one GEMM"),
        (ChunkedBackwards, None),
        (WritesBetween, None),
        (PassesOnBetween, None),
        (OtherInputs, None),
        (Sometimes, None),
    ],
)
def test_ways_to_write_an_mlp(make, found):
    fused, plain = twins(make())
    assert bimetal.fusions(fused) == [f"model: {found}"] * bool(found)
    assert_agree(fused, plain, 0.01 if found and "gated" in found else 0)


class NormAfter(Block):
    def forward(self, x):
        return self.first(x + self.mlp(x))


class NormIsTheResidual(Block):
    def forward(self, x):
        x = self.first(x)
        return x + self.mlp(x)


class NormEscapesOnOnePath(Block):
    def forward(self, x, keep=None):
        x = self.first(x)
        if keep is not None:
            keep.append(x)
        return self.mlp(x)


class NormInALoop(Block):
    def forward(self, x):
        x = self.first(x)
        for _ in range(2):
            x = x + self.mlp(x)
        return x


class NormInAClosure(Block):
    def forward(self, x):
        def later():
            return y.mean()

        y = self.first(x)
        return self.mlp(y) + later()


class NormOnOnePath(Block):
    def forward(self, x):
        y = self.first(x) if x.dim() == 3 else x
        x += self.mlp(y) / y.size(-1) ** 0.1
        return x


def casting(forward):
    @functools.wraps(forward)
    def wrapper(self, *arguments):
        return 2 * forward(self, *(each.flip(1) if torch.is_tensor(each) else each for each in arguments))

    return wrapper


class Decorated(Mlp):
    @casting
    def forward(self, x):
        return self.w2(self.f(self.w1(x)) * self.w3(x))


class HarmlesslyDecorated(Mlp):
    @torch.no_grad()
    def forward(self, x):
        return self.w2(self.f(self.w1(x)) * self.w3(x))


class Centred(Scaler):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class EpsOutside(Scaler):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-5) * self.gain


@pytest.mark.parametrize(
    ("make", "norms"),
    [
        (lambda: Block(norm=lambda: nn.RMSNorm(WIDTH, 1e-5)), 2),
        (lambda: Block(mlp=HarmlesslyDecorated()), 2),
        (lambda: Block(mlp=Decorated()), 1),
        (NormOnOnePath, 1),
        (lambda: Block(mlp=PassesOnBetween()), 1),
        (lambda: Block(norm=lambda: nn.LayerNorm(WIDTH, bias=False)), 0),
        (lambda: Block(norm=Centred), 0),
        (lambda: Block(norm=EpsOutside), 0),
        (NormAfter, 0),
        (NormIsTheResidual, 0),
        (NormEscapesOnOnePath, 0),
        (NormInALoop, 0),
        (NormInAClosure, 0),
    ],
)
def test_a_norm_quantizes_only_if_nothing_else_can_see_it(make, norms):
    fused, plain = twins(make())
    assert len([line for line in bimetal.fusions(fused) if line.startswith("model")]) == norms
    assert_agree(fused, plain, 0.015)


def test_a_float_layer_among_the_consumers_keeps_the_norm_apart():
    model = bimetal.quantize_(Block(), filter=lambda name, _: name != "mixer.c")
    fused, plain = twins(model.requires_grad_(False), None)
    assert bimetal.fusions(fused) == [ALL_OF_A_BLOCK[1], "mixer: a, b are one GEMM", ALL_OF_A_BLOCK[3]]
    assert_agree(fused, plain)


def test_a_forward_without_source_is_left_alone():
    scope = {"Mlp": Mlp}
    exec("class Typed(Mlp):\n def forward(self, x): return self.w2(self.f(self.w1(x)) * self.w3(x))", scope)
    fused, plain = twins(Block(mlp=scope["Typed"]()))
    assert bimetal.fusions(fused) == ALL_OF_A_BLOCK[::2]
    assert_agree(fused, plain)


def test_source_that_has_changed_since_it_was_imported_is_not_trusted(tmp_path):
    text, scope = (
        "class Edited(Mlp):\n def forward(self, x): return self.w2(self.f(self.w1(x)) + self.w3(x))",
        {"Mlp": Mlp},
    )
    (path := tmp_path / "edited.py").write_text(text.replace("+", "*"))
    exec(compile(text, path, "exec"), scope)
    fused, plain = twins(scope["Edited"]())
    assert bimetal.fusions(fused) == []
    assert_agree(fused, plain, 0)


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + x[..., :1]


def doubling(module, inputs, result):
    return 2 * result


CHANGES = {
    "hook on a projection": lambda model: model.mixer.a.register_forward_hook(doubling),
    "hook on a gate": lambda model: model.mlp.w1.register_forward_hook(doubling),
    "hook on an activation": lambda model: model.mlp.f.register_forward_hook(doubling),
    "hook on a norm": lambda model: model.second.register_forward_hook(doubling),
    "hook before the last layer": lambda model: model.mlp.w2.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "hook before a module": lambda model: model.mlp.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "adapter": lambda model: setattr(model.mixer, "a", Adapter(model.mixer.a)),
    "another activation": lambda model: setattr(model.mlp, "f", nn.Tanh()),
    "another forward": lambda model: setattr(model.mlp.w3, "forward", lambda x: x.repeat(1, 1, 2)[..., :384]),
    "another weight": lambda model: setattr(model.mixer.a, "weight", model.mixer.a.weight.flip(0)),
    "other data": lambda model: setattr(model.mlp.w3.weight, "data", model.mlp.w3.weight.flip(0)),
    "another bias": lambda model: setattr(model.mixer.b, "bias", nn.Parameter(torch.ones(128), False)),
    "another norm weight": lambda model: setattr(model.first, "gain", nn.Parameter(torch.ones(WIDTH), False)),
    "a write in place": lambda model: model.mlp.w3.weight_scale.mul_(3),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("is_later", [True, False])
def test_a_change_takes_effect(change, is_later):
    fused, plain = twins(Block())
    fused, before = fused if is_later else copy.deepcopy(plain), plain(tokens(plain))
    change(fused)
    change(plain)
    assert (plain(tokens(plain)) - before).norm() > 0.03 * before.norm()
    assert_agree(fused if is_later else bimetal.fuse_(fused), plain, 0.01)


def test_a_fusion_returns_when_a_hook_goes(monkeypatch):
    fused, seen = twins(Block())[0], []
    with fused.mixer.b.register_forward_hook(doubling):
        fused(tokens(fused))
        assert bimetal.fusions(fused) == ALL_OF_A_BLOCK[3:]
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        fused(tokens(fused))
    assert set(seen) == set(fused.modules())
    assert bimetal.fusions(fused) == ALL_OF_A_BLOCK
    monkeypatch.setattr(Mlp, "forward", lambda self, x: 0 * x)
    assert fused.mlp(tokens(fused)).eq(0).all()
    assert fused(tokens(fused)).isfinite().all()


def reloaded(model, is_zip=True):
    torch.save(model, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(model):
    model.load_state_dict({name: tensor.clone() for name, tensor in model.state_dict().items()}, assign=True)
    return model


@pytest.mark.parametrize("scheme", ["int8", "fp8_block"])
@pytest.mark.parametrize(
    "step",
    [
        copy.deepcopy,
        reloaded,
        assigned,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.bfloat16(),
    ],
    ids=["deepcopy", "torch.save", "assign", "pickle", "bfloat16"],
)
def test_it_stays_fused(scheme, step):
    fused, plain = map(step, twins(Block(), scheme))
    assert bimetal.fusions(fused) == ALL_OF_A_BLOCK
    assert held_bytes(fused) <= held_bytes(plain) + 4 * 128
    assert_agree(fused, plain, 0.02)


def assert_the_legacy_format_loses_nothing(scheme):
    fused, plain = twins(Block(), scheme)
    opened = reloaded(fused, is_zip=False)
    assert_same_bits(opened(tokens(plain)), plain(tokens(plain)))
    assert_same_bits(bimetal.fuse_(opened)(tokens(fused)), fused(tokens(fused)))


def test_torchs_legacy_format_opens_whole_and_unfused():
    assert_the_legacy_format_loses_nothing("int8")


@pytest.mark.needs("hardware")
def test_it_stays_fused_on_another_device(backend):
    fused, plain = (model.to(backend.device) for model in twins(Block()))
    assert bimetal.fusions(fused) == ALL_OF_A_BLOCK
    assert_agree(fused, plain)


def test_it_takes_other_weights_even_if_it_was_made_in_inference_mode():
    plain = twins(Block())[1]
    with torch.inference_mode():
        fused, made_inside = bimetal.fuse_(plain), twins(Block())[0]
        assert bimetal.fusions(made_inside) == ALL_OF_A_BLOCK
        made_inside.load_state_dict((other := twins(Block())[1]).state_dict())
    fused.load_state_dict(other.state_dict())
    assert_agree(fused, other)
    assert_agree(made_inside, other)


def test_weights_are_freed_at_once():
    fused = twins(Block())[0]
    storages = [weakref.ref(layer.weight.untyped_storage()) for layer in (fused.mlp.w1, fused.mixer.a)]
    gc.disable()
    try:
        for layer in (fused.mlp.w1, fused.mlp.w3):
            layer.weight = layer.weight.clone()
        fused(tokens(fused))
        assert storages[0]() is None
        del fused
        assert storages[1]() is None
    finally:
        gc.enable()


def test_tied_weights_stay_tied():
    model = bimetal.quantize_(Block())
    model.mixer.c.weight = model.mixer.b.weight
    fused, plain = twins(model.requires_grad_(False), None)
    assert fused.mixer.c.weight.data_ptr() == fused.mixer.b.weight.data_ptr()
    assert_agree(fused, plain)


def with_scheme(model, scheme, input_scales=None):
    """As a checkpoint gives them."""
    bimetal.quantize_(model, Scheme(scheme.dtype, scheme.weights)).requires_grad_(False)
    for name, layer in model.named_modules():
        if isinstance(layer, bimetal.nn.Linear):
            layer.scheme = scheme
            if scheme.inputs == "static":
                layer.input_scale = torch.tensor([(input_scales or {}).get(name, 0.04)])
                layer.input_zero_point = torch.tensor([3]).int() if scheme.asymmetric else None
    return model


@pytest.mark.parametrize(
    ("scheme", "count"),
    [
        (Scheme(FP8, "tensor", "static"), 4),
        (Scheme(torch.int8, "tensor", "token"), 4),
        (Scheme(torch.int8, "channel", "tensor"), 2),
        (Scheme(torch.int8, "channel", "token", True), 2),
        (Scheme(torch.int8, "channel", "static", True), 2),
    ],
    ids=str,
)
def test_other_schemes(scheme, count):
    fused, plain = twins(with_scheme(Block(), scheme), None)
    assert len(bimetal.fusions(fused)) == count
    assert_agree(fused, plain)


def test_different_static_scales_stay_apart_also_when_they_come_later():
    scheme = Scheme(torch.int8, "tensor", "static")
    fused, plain = twins(with_scheme(Block(), scheme, {"mixer.a": 0.005}), None)
    assert bimetal.fusions(fused)[:2] == [ALL_OF_A_BLOCK[1], "mixer: b, c are one GEMM"]
    assert_agree(fused, plain)
    (alike, _), (written, twin) = (twins(with_scheme(Block(), scheme), None) for _ in range(2))
    alike.load_state_dict(plain.state_dict())
    assert_agree(alike, plain)
    for model in (written, twin):
        model.mixer.a.input_scale.fill_(0.005)
        model.mlp.w3.weight_scale.mul_(3)
    assert_agree(written, twin)


def assert_a_graph_follows_a_load(scheme):
    """Like a CUDA graph, one from make_fx holds the memory that its ops were given."""
    fused, other = (twins(with_scheme(Block(), scheme), None)[0] for _ in range(2))
    graph = make_fx(lambda x: fused(x))(tokens(fused))
    assert "gated_gemm" in graph.code
    fused.load_state_dict({name: 2 * each if "scale" in name else each for name, each in other.state_dict().items()})
    assert_same_bits(graph(tokens(fused)), fused(tokens(fused)))


@pytest.mark.parametrize("scheme", [Scheme(torch.int8), Scheme(FP8, "tensor", "static")], ids=str)
def test_a_captured_graph_follows_a_load(scheme):
    assert_a_graph_follows_a_load(scheme)


def test_blocks_that_do_not_line_up_stay_apart():
    fused, plain = twins(Block(Mixer((256, 64, 64)), Mlp(inner=192)), "fp8_block")
    assert bimetal.fusions(fused) == [*ALL_OF_A_BLOCK[:2], "mixer: a, b are one GEMM"]
    assert_agree(fused, plain)


def test_a_backward_pass_is_refused():
    fused = bimetal.fuse_(bimetal.quantize_(Block()))
    result = fused(tokens(fused))
    with torch.no_grad():
        assert_same_bits(result.detach(), fused(tokens(fused)))
    with pytest.raises(RuntimeError, match="has no backward pass"):
        result.sum().backward()


@pytest.mark.needs("native")
@pytest.mark.parametrize("scheme", ["int8", "fp8_block"])
def test_layers_share_one_compiled_graph(backend, scheme):
    if scheme != "int8" and FP8 not in backend.operand_types:
        pytest.skip("needs a GPU with FP8 matrix units")
    blocks, graphs = [twins(Block().to(backend.device), scheme)[0] for _ in range(2)], []
    torch.compiler.reset()
    compiled = torch.compile(
        lambda block, x: block(x), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for block in blocks:
        assert_same_bits(compiled(block, tokens(block)), block(tokens(block)))
    assert [graph.code.count("bimetal.gated_gemm_quantize") for graph in graphs] == [1]
    blocks[0].mixer.a.weight = blocks[0].mixer.a.weight.view(torch.int8).flip(0).view(blocks[0].mixer.a.weight.dtype)
    assert_same_bits(compiled(blocks[0], tokens(block)), blocks[0](tokens(block)))


def test_fast_accum_reaches_every_gemm():
    fused = bimetal.fuse_(bimetal.quantize_(Block(), "fp8", fast_accum=True))
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        compiled(tokens(fused))
        fused.mixer.b.fast_accum = False
        compiled(tokens(fused))
    assert [graph.code.count("fast_accum = True") for graph in graphs] == [4, 3]
    assert "fast_accum" in repr(fused.mixer.a)
    with pytest.raises(TypeError, match="fast_accum is 'no'"):
        bimetal.quantize_(Block(), "fp8", fast_accum="no")


def test_bad_models():
    with pytest.raises(TypeError, match="model is str"):
        bimetal.fuse_("llama")
    with pytest.raises(ValueError, match=r"holds no bimetal\.nn\.Linear; call bimetal\.quantize_"):
        bimetal.fuse_(Block())
