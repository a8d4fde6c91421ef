"""Programs written against 0.1.0 keep working, and what it stored still opens. record.py made its folder."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import bimetal
from bimetal.backends.amd.aiter_manifest import listed_objects
from bimetal.backends.targets import find_target
from bimetal.nn import Linear
from bimetal.tiles.config import Shape, Variant
from bimetal.tiles.selection import select_tile
from bimetal.tiles.tables import costs_for, read_table
from tests.emulated_gpu import emulated_gpu
from tests.release import interface
from tests.release.record import LAYERS, SIZES
from tests.support import assert_same_bits

RELEASE = Path(__file__).with_name("0.1.0")
RELEASED = json.loads((RELEASE / "interface.json").read_text())


def extends(now, then):
    """Parameters, each as a name, whether it is keyword-only, and its default."""
    kept = [
        [name, is_keyword, default if [name, is_keyword, None] not in then else None]
        for name, is_keyword, default in now
    ]
    positional, added = [each for each in then if not each[1]], [each for each in kept if each not in then]
    return (
        kept[: len(positional)] == positional and all(each in kept for each in then) and all(each[2] for each in added)
    )


def test_what_counts_as_extending():
    a, b, c = ["a", False, None], ["b", False, "1"], ["c", True, "2"]
    assert extends([["a", False, "0"], b, c], [a, b, c])
    assert extends([a, b, ["d", False, "3"], c], [a, b, c])
    for now in ([a, b], [b, a, c], [a, ["b", False, "0"], c], [a, b, c, ["d", True, None]]):
        assert not extends(now, [a, b, c])


def test_names_and_their_arguments():
    now = interface.names()
    for name, parameters in RELEASED["names"].items():
        assert extends(now[name] or [], parameters or []), name


def test_schemas():
    def parameters(schema):
        return [
            [
                (each.name, str(each.type).removeprefix("Optional[").strip("]"), each.is_write),
                each.kwarg_only,
                each.has_default_value() or None,
            ]
            for each in schema.arguments
        ]

    now = interface.schemas()
    for name, text in RELEASED["schemas"].items():
        text = text.replace("layout=16", "layout=[16, 16]")  # torch prints a list of equal defaults as one
        old, new = map(torch._C.parse_schema, (text, now[name]))
        assert extends(parameters(new), parameters(old)), name
        assert [each.type for each in new.returns] == [each.type for each in old.returns]
        for before, after in zip(old.arguments, new.arguments, strict=False):
            assert before.type.isSubtypeOf(after.type), (name, before.name)
            assert after.default_value in (before.default_value, None), (name, before.name)  # None means the function's
    weight = torch.randint(-128, 128, (32, 32), dtype=torch.int8)
    assert torch.equal(torch.ops.bimetal.shuffle_weight(weight), torch.ops.bimetal.shuffle_weight(weight, [16, 16]))


def test_flags():
    now = interface.flags()
    for flag, old in RELEASED["flags"].items():
        assert now[flag]["nargs"] == old["nargs"], flag
        assert set(now[flag]["choices"]) >= set(old["choices"]), flag
    commands = {flag.split()[0] for flag in RELEASED["flags"]}
    required = {flag for flag in now if now[flag]["required"] and flag.split()[0] in commands}
    assert required <= {flag for flag, old in RELEASED["flags"].items() if old["required"]}


def from_state():
    layers = torch.nn.ModuleDict({name: Linear(*SIZES, scheme=scheme) for name, scheme in LAYERS.items()})
    layers.load_state_dict(torch.load(RELEASE / "state.pt"))
    return layers


@pytest.mark.parametrize(
    "load",
    [
        from_state,
        lambda: torch.load(RELEASE / "layers.pt", weights_only=False),
        lambda: pickle.loads((RELEASE / "layers.pickle").read_bytes()),
    ],
    ids=["state_dict", "torch.save", "pickle"],
)
def test_stored_layers_give_the_results_that_they_gave(load):
    layers, expected = load(), torch.load(RELEASE / "expected.pt")
    assert {name: layer.scheme for name, layer in layers.items()} == LAYERS
    for name, layer in layers.items():
        assert_same_bits(layer(expected["x"]), expected["results"][name])


def test_a_saved_model():
    model, expected = bimetal.from_pretrained(RELEASE / "model"), torch.load(RELEASE / "expected.pt")["model"]
    assert model.state_dict().keys() == expected.keys()
    for name, tensor in model.state_dict().items():
        assert_same_bits(tensor, expected[name])
    assert model(torch.tensor([[1, 2, 3]])).logits.isfinite().all()


@pytest.fixture
def setting(monkeypatch):
    def change(name, file):
        monkeypatch.setenv(name, str(RELEASE / file))
        bimetal.reload_configs()

    yield change
    monkeypatch.undo()
    bimetal.reload_configs()


def test_tile_tables(setting):
    hopper, amd = read_table(RELEASE / "sm_90a.yaml"), read_table(RELEASE / "gfx942.yaml")
    assert [len(entries) for entries in (hopper.candidates, hopper.rows, amd.candidates)] == [25, 1, 5]
    setting("BIMETAL_CONFIGS", "sm_90a.yaml")
    for m in (512, 513):  # its row, and its candidates at its rates
        reason = select_tile(Shape(m, 1024, 4096), Variant.of_mode("fp8_block"), find_target("sm_90a")).reason
        assert ("the row at" in reason) == (m == 512)
    assert (
        str(RELEASE) in select_tile(Shape(512, 1024, 4096), Variant.of_mode("fp8_block"), find_target("sm_90a")).reason
    )
    assert costs_for("sm_90a", "wgmma").load_bytes == 43900


def test_the_manifest_of_aiters_objects(setting):
    setting("BIMETAL_AITER_MANIFEST", "aiter.yaml")
    assert [gemm.sha256 for gemm in listed_objects()] == [
        line.split()[-1].strip('"') for line in (RELEASE / "aiter.yaml").read_text().splitlines() if "sha256:" in line
    ]


def test_a_bundle_warns_and_compiles(setting, caplog):
    x = torch.randn(3, 64)
    expected = bimetal.quantize(x)[0]
    setting("BIMETAL_BUNDLE", "bundle")
    with emulated_gpu("gfx1100", fresh=True):
        assert torch.equal(bimetal.quantize(x)[0], expected)
    assert "is stale" in caplog.text
