"""Tile tables as people write them: a row decides the launch, and a fault is named with its file and line."""

import dataclasses
import os
import re
import statistics

import pytest
import torch

import bimetal
from bimetal import TileConfig
from bimetal.backends.targets import AMD_TARGETS, find_target
from bimetal.backends.yaml_files import FileError
from bimetal.cli import main
from bimetal.ops.gemm.kernels import gemm_variants
from bimetal.tiles.config import Shape, Variant
from bimetal.tiles.selection import candidate_builds, select_tile, useful_splits
from bimetal.tiles.tables import costs_for, read_table
from tests import emulator
from tests.emulated_gpu import emulated_gpu
from tests.moe_oracle import assert_moe, random_layer
from tests.support import assert_gemm, random_problem

SMALL = "{loop: mma, m: 16, n: 64, k: 256, warps_m: 1, warps_n: 4, stages: 1}"
SQUARE = "{loop: mma, m: 64, n: 64, k: 128, warps_m: 2, warps_n: 2, stages: 1}"
ROW = f"""\
  - dtype: int8
    m: [1, 128]
    n: 256
    tile: {SQUARE}
"""
TABLE = f"version: 1\narch: gfx942\nrows:\n{ROW}"
GFX942, INT8 = AMD_TARGETS["gfx942"], Variant(torch.int8)


@pytest.fixture
def overlay(tmp_path, monkeypatch):
    """Writes the user's table, and returns its path."""

    def write(text):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        monkeypatch.setenv("BIMETAL_CONFIGS", str(path))
        bimetal.reload_configs()
        return path

    yield write
    bimetal.reload_configs()


def test_changing_a_row_changes_what_is_launched(overlay):
    problem = random_problem(100, 256, 512, torch.int8)
    blocks = {SQUARE: 2 * 4, SMALL: 7 * 4, SQUARE.replace("}", ", split_k: 3}"): 2 * 4 * 3}
    with emulated_gpu("gfx942"):
        for tile, count in blocks.items():
            overlay(TABLE.replace(SQUARE, tile))
            emulator.take_launches()
            assert_gemm(bimetal.gemm(*problem), *problem)
            assert [(launch.symbol, launch.grid) for launch in emulator.take_launches()] == [("gemm", (count, 1, 1))]


@pytest.mark.parametrize(
    ("shape", "mode", "applies"),
    [
        (Shape(1, 256, 64), "int8", True),
        (Shape(128, 256, 9999, 3), "int8", True),
        (Shape(129, 256, 64), "int8", False),
        (Shape(128, 255, 64), "int8", False),
        (Shape(128, 256, 64), "fp8", False),
    ],
)
def test_a_row_covers_exactly_its_ranges(overlay, shape, mode, applies):
    path = overlay(TABLE)
    assert (select_tile(shape, Variant.of_mode(mode), GFX942).reason == f"the row at {path}:4") == applies
    assert "cost model" in select_tile(shape, Variant.of_mode(mode), AMD_TARGETS["gfx950"]).reason


def test_a_grouped_row_serves_the_moe_layer_and_nothing_else(overlay):
    layer = random_layer(10, 2, 3, 64, 128, torch.int8)
    with emulated_gpu("gfx942"):
        for schedule, blocks in (("dense", (3 + 1) * 4), ("grouped", 3 * 4)):
            overlay(TABLE.replace("n: 256", f"n: 256\n    schedule: {schedule}"))
            emulator.take_launches()
            assert_moe(bimetal.moe(**layer), layer)
            launches = emulator.take_launches()
            assert [each.symbol for each in launches] == ["quantize", "route", "gemm", "quantize", "gemm", "combine"]
            assert launches[2].grid == (blocks, 1, 1)
    assert "cost model" in select_tile(Shape(20, 256, 64), INT8, GFX942).reason
    with pytest.raises(FileError, match="yaml:4: schedule is 'group'; it must be one of dense, grouped"):
        read_table(overlay(TABLE.replace("n: 256", "schedule: group")))


@pytest.mark.parametrize("name", ["sm_90a", "sm_89", *AMD_TARGETS])
def test_a_grouped_tile_grows_with_the_tokens_for_each_expert(name):
    def height(rows, experts):
        variant = Variant(torch.int8, grouping="grouped")
        return select_tile(Shape(rows, 2048, 2048, experts), variant, find_target(name)).build.tile.m

    assert (height(8, 128), height(2048, 512)) == (16, 16)
    assert height(2048, 2) >= 64


def test_a_table_for_another_processor_count_gives_way_to_the_cost_model(overlay, capsys):
    path = overlay(TABLE + "    processors: 304\n")
    for processors, rule in (("304", f"the row at {path}:4"), ("80", "the cost model")):
        assert main(["explain", "100", "256", "512", "--arch", "gfx942", "--processors", processors]) == 0
        assert re.search(f"chosen by +{re.escape(rule)}", capsys.readouterr().out)


@pytest.mark.parametrize("name", ["sm_80", "sm_90a", "sm_130", *AMD_TARGETS])
@pytest.mark.parametrize("processors", [2, 16, 114, 1000])
def test_any_processor_count_gets_a_tile_that_can_run(name, processors):
    target = dataclasses.replace(find_target(name), processors=processors)
    for variant in gemm_variants(target):
        for shape in (Shape(1, 32, 16), Shape(7, 4096, 4096), Shape(80000, 4096, 4096)):
            build = select_tile(shape, variant, target).build
            assert build.fault is None
            assert (build.tile.split_k - 1) * build.tile.k < shape.k  # no slice is empty


SAME = {
    "BOM": "\ufeff" + TABLE,
    "CRLF": TABLE.replace("\n", "\r\n"),
    "UTF-16": TABLE.encode("utf-16"),
    "a Latin-1 comment": (TABLE + "# 5 \xb5s\n").encode("latin-1"),
    "tabs as indentation": TABLE.replace("  ", "\t"),
    "tabs after colons": TABLE.replace(": ", ":\t"),
    "spaces at the ends of lines": TABLE.replace("\n", "  \n"),
    "no last newline": TABLE.rstrip(),
    "document marks": f"---\n{TABLE}...\n",
    "a duplicate row": TABLE + ROW,
    "quoted numbers": re.sub(r"\b(\d+)\b", r'"\1"', TABLE),
    "floats": re.sub(r"\b(\d+)\b", r"\1.0", TABLE),
    "leading zeros": TABLE.replace("64", "064").replace("128", "0128"),
    "a quoted tile": TABLE.replace(SQUARE, f'"{SQUARE}"'.replace("64", "064")),
    "a tile in block style": TABLE.replace(SQUARE, "".join(f"\n      {field}" for field in SQUARE[1:-1].split(", "))),
    "an anchor and a merge": TABLE.replace(
        SQUARE, f"{{<<: {SMALL}, m: &side 64, n: *side, k: 128, warps_m: 2, warps_n: 2}}"
    ),
    "a device's own name": TABLE.replace("gfx942", "gfx942:sramecc+:xnack-"),
}


@pytest.mark.parametrize("edit", SAME)
def test_edits_that_mean_the_same(overlay, edit):
    table = read_table(overlay(SAME[edit]))
    (row,) = table.rows
    assert (table.architectures, row.modes, row.ranges[:2]) == (
        ("gfx942",),
        ("int8",),
        (range(1, 129), range(256, 257)),
    )
    assert row.tile == TileConfig("mma", 64, 64, 128, 2, 2, 1)


FAULTS = [
    ("    n: 256", "\tn: 256", 6, "indent with spaces, not tabs"),
    ("rows:\n", "rows:\n" + ROW.replace(SQUARE, SMALL), 8, "the conditions of the one at .*:4, but another tile"),
    ("    n: 256", "    n: 256\n    n: 512", 7, "the key 'n' appears twice"),
    ("dtype", "dtpye", 4, "unknown key 'dtpye'; did you mean 'dtype'"),
    ("stages", "stage", 7, "unknown key 'stage'; did you mean 'stages'"),
    ("rows", "row", 1, "unknown key 'row'; did you mean 'rows'"),
    (", stages: 1", "", 7, "missing stages"),
    (
        "m: 64, n: 64, k: 128",
        "m: 128, n: 128, k: 512",
        7,
        r"cannot run int8 on gfx942: it needs \d+ bytes of shared memory, and the chip has 65536",
    ),
    ("m: 64", "m: 512", 7, "m is 512; it must be an integer from 16 to 256"),
    ("m: 64", "m: 64.5", 7, "m is 64.5"),
    ("stages: 1", "stages: yes", 7, "stages is True"),
    ("stages: 1", 'stages: "1\\n#error"', 7, "stages is '1.n#error'"),
    ("loop: mma", "loop: wgmma", 7, "the wgmma loop needs sm_90a"),
    ("loop: mma", "loop: mma -o x", 7, "loop is 'mma -o x'"),
    ("[1, 128]", "[128, 1]", 4, r"m is \[128, 1\]"),
    ("[1, 128]", "1-128", 4, "m is '1-128'; it must be a number"),
    ("int8", "int4", 4, "dtype is 'int4'"),
    ("gfx942", "../gfx942", 1, "architecture '../gfx942' is not supported"),
    ("gfx942", "[]", 1, "it must name an architecture"),
    ("version: 1", "version: 2", 1, "version is 2; this release reads version 1"),
    ("version: 1\n", "", 1, "version is None"),
    ("1}\n", "1", 8, "expected ',' or '}'"),
    (SQUARE, f'"{SQUARE[:-1]}, m: 32}}"', 4, "the key 'm' appears twice"),
    (SQUARE, "!!python/object/apply:os.getpid []", 7, "could not determine a constructor"),
    (TABLE, "", 1, "expected a mapping"),
]


@pytest.mark.parametrize(("old", "new", "line", "cause"), FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_named_with_its_file_and_line(overlay, old, new, line, cause):
    path = overlay(TABLE.replace(old, new))
    with pytest.raises(FileError, match=f"^{re.escape(str(path))}:{line}: .*{cause}"):
        select_tile(Shape(1, 256, 64), INT8, GFX942)


def test_a_table_cut_anywhere_is_refused_or_has_no_part_of_a_row(overlay):
    whole = read_table(overlay(TABLE)).rows
    for length in range(len(TABLE)):
        path = overlay(TABLE[:length])
        try:
            outcome = read_table(path).rows
        except FileError as error:
            outcome = str(error).partition(":")[0]
        assert outcome in ((), whole, str(path))


BOMB = "[&a0 [x, x], " + ", ".join(f"&a{level + 1} [*a{level}, *a{level}]" for level in range(60)) + "]"
ABSURD = {
    "over 16 MiB": (lambda: TABLE + "#" * (16 << 20), "larger than 16 MiB"),
    "an alias bomb": (lambda: TABLE.replace("int8", BOMB), "once aliases are expanded"),
    "an alias bomb in a quoted tile": (lambda: TABLE.replace(SQUARE, f'"{BOMB}"'), "once aliases are expanded"),
    "aliases of long text": (lambda: f"version: [&a {'x' * 2**20}{', *a' * 999}]", "once aliases are expanded"),
    "an alias inside itself": (lambda: TABLE.replace("int8", "&a [*a]"), "once aliases are expanded"),
    "deep nesting": (lambda: "version: " + "[" * 100_000, "too deep|nesting depth"),
    "a tag on the wrong value": (lambda: "version: !!bool 7", "not yaml"),
    "binary data": (lambda: bytes(range(256)), "not yaml"),
    "half a UTF-16 character": (lambda: TABLE.encode("utf-16")[:-1], "not yaml"),
}


@pytest.mark.parametrize("kind", ABSURD)
def test_absurd_files_are_refused(overlay, kind):
    make, cause = ABSURD[kind]
    path = overlay(make())
    with pytest.raises(FileError, match=f"^{re.escape(str(path))}.*({cause})"):
        read_table(path)


def test_folders_and_lists_of_tables(overlay, monkeypatch, tmp_path):
    first = overlay(TABLE)
    (folder := tmp_path / "more").mkdir()
    (folder / "other.yml").write_text(TABLE.replace(SQUARE, SMALL))
    (folder / "._other.yml").write_bytes(bytes(range(256)))
    for paths, tile in (((first, folder), SQUARE), ((folder, first), SMALL)):
        monkeypatch.setenv("BIMETAL_CONFIGS", os.pathsep.join(map(str, paths)))
        bimetal.reload_configs()
        assert str(select_tile(Shape(1, 256, 64), INT8, GFX942).build.tile) == tile
    monkeypatch.setenv("BIMETAL_CONFIGS", str(tmp_path / "absent"))
    bimetal.reload_configs()
    with pytest.raises(FileError, match=r"BIMETAL_CONFIGS names .*absent, which does not exist"):
        select_tile(Shape(1, 256, 64), INT8, GFX942)


@pytest.mark.parametrize("mode", ["int8", "fp8", "fp8_fast", "fp8_block"])
@pytest.mark.parametrize(
    ("n", "k"), [(4096, 4096), (1280, 8192), (2112, 7168), (1024, 4096), (4096, 14336), (28672, 4096)]
)
def test_serving_one_weight_leaves_room_for_a_quantizer_in_12_kernels(mode, n, k):
    variant, hopper = Variant.of_mode(mode), find_target("sm_90a")
    tiles = {select_tile(Shape(m, n, k), variant, hopper).build.tile.compiled for m in range(1, 8193, 7)}
    assert 1 < len(tiles) <= 11


@pytest.mark.parametrize("mode", ["int8", "fp8_block"])
@pytest.mark.parametrize(("n", "k"), [(1024, 6144), (768, 3584), (2944, 3584), (6400, 7168)])
def test_a_weights_shortlist_costs_under_a_percent_on_average(mode, n, k):
    variant, hopper = Variant.of_mode(mode), find_target("sm_90a")
    costs, builds = costs_for("sm_90a", "wgmma"), candidate_builds(variant, hopper, "wgmma")

    def time_over_best(shape):
        chosen = select_tile(shape, variant, hopper).build
        best = min(build.microseconds(shape, split, costs) for build in builds for split in useful_splits(build, shape))
        return chosen.microseconds(shape, chosen.tile.split_k, costs) / best

    assert statistics.mean(time_over_best(Shape(m, n, k)) for m in range(3, 8193, 61)) < 1.01
