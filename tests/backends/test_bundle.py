"""`bimetal build`, and running from what it makes."""

import shutil

import pytest
import torch
import yaml

import bimetal
from bimetal.backends.jit import sources
from bimetal.backends.jit.bundle import Bundle
from bimetal.backends.targets import find_target
from bimetal.backends.yaml_files import FileError
from bimetal.cli import main
from bimetal.ops.core.op import all_kernels
from bimetal.ops.quantize.launch import quantize_kernel
from tests import emulator
from tests.emulated_gpu import amd_compiler, emulated_gpu
from tests.support import assert_gemm, assert_same_bits, random_problem

TARGET, NVIDIA = find_target("gfx1100"), find_target("sm_80")
QUANTIZER = quantize_kernel(torch.float32, 8, torch.int8)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """In two runs. sm_80 has no FP8, so it gets only the kernels that are quick to compile."""
    folder = tmp_path_factory.mktemp("built") / "new folder"
    assert main(["build", "--arch", "gfx1100:xnack-", "--out", str(folder)]) == 0
    assert main(["build", "--arch", "sm_80", "--dtype", "fp8", "--out", str(folder)]) == 0
    return folder


@pytest.fixture
def folder(built, tmp_path, monkeypatch):
    """A copy, in use."""
    copy = shutil.copytree(built, tmp_path / "moved")
    monkeypatch.setenv("BIMETAL_BUNDLE", str(copy))
    return copy


@pytest.fixture
def no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("BIMETAL_CACHE_DIR", str(tmp_path / "empty"))
    with amd_compiler(tmp_path / "absent"):
        yield


def quantizer_path(folder, target=TARGET):
    return folder / Bundle.read(folder).entries[(target.name, *QUANTIZER.identity(target)[:2])].file


def replace_quantizer(folder, image, target=TARGET):
    """With a manifest that vouches for it."""
    bundle = Bundle.read(folder)
    bundle.add(target, *QUANTIZER.identity(target), image, "some compiler")
    bundle.save()


def assert_refused(message, error=bimetal.BackendError):
    with emulated_gpu(TARGET.name, fresh=True):
        emulator.take_launches()
        with pytest.raises(error, match=message) as raised:
            bimetal.quantize(torch.randn(4, 64))
        assert emulator.take_launches() == []
    return str(raised.value)


def test_it_holds_every_kernel_that_was_asked_for(folder):
    wanted = [(TARGET, kernel) for kernel in all_kernels(TARGET)] + [(NVIDIA, k) for k in all_kernels(NVIDIA, ["fp8"])]
    bundle = Bundle.read(folder)
    assert len(bundle.entries) == len(wanted) == len(list(folder.glob("*/*")))
    assert not [entry for entry in bundle.entries.values() if (entry.arch, entry.kernel) == ("sm_80", "gemm")]
    for target, kernel in wanted:
        assert bundle.find(target, *kernel.identity(target)) == kernel.compile(target)


@pytest.mark.usefixtures("folder", "no_compiler")
def test_ops_need_no_compiler():
    torch.manual_seed(0)
    x = torch.randn(5, 133).half()
    with emulated_gpu(TARGET.name, fresh=True):
        for m in (1, 70, 300):
            problem = random_problem(m, 200, 272, torch.int8)
            assert_gemm(bimetal.gemm(*problem), *problem)
        assert_gemm(bimetal.gemm(*problem, a_zero_point=7), *problem, a_zero_point=7)
        assert bimetal.num_segments(torch.tensor([0, 3, 5, -1], dtype=torch.int32)) == 2
        q, _ = bimetal.quantize(x)
    assert_same_bits(q, bimetal.quantize(x)[0])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "is corrupt"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"\xbf", b"\xbe", 1)), "is corrupt"),
        (lambda path: path.unlink(), "cannot be read"),
    ],
    ids=["truncated", "flipped", "deleted"],
)
def test_a_damaged_object_is_named(folder, damage, message):
    damage(path := quantizer_path(folder))
    assert str(path) in assert_refused(message)


@pytest.fixture
def later_source(monkeypatch):
    files = dict(sources.source_files())
    files["hip/core/numbers.h"] += "// a later release\n"
    monkeypatch.setattr(sources, "source_files", lambda: files)


@pytest.mark.usefixtures("later_source")
def test_a_stale_object_is_compiled_again_with_a_warning(folder, caplog):
    quantizer_path(folder).unlink()
    assert QUANTIZER.code_object(TARGET) == QUANTIZER.compile(TARGET)
    assert f"the bundle {folder} is stale" in caplog.text


@pytest.mark.usefixtures("later_source", "no_compiler")
def test_a_stale_object_and_no_compiler(folder):
    assert str(folder) in assert_refused("is stale.*, and BIMETAL_AMD_COMPILER")


@pytest.mark.parametrize("other", ["gfx1201", "sm_80"])
def test_an_object_for_another_target_is_named(folder, other):
    replace_quantizer(folder, QUANTIZER.compile(find_target(other)))
    assert str(quantizer_path(folder)) in assert_refused(f"is for {other}, not gfx1100")


@pytest.mark.parametrize("other", ["sm_90a", "sm_120", "gfx1100"])
def test_nvidia_objects_are_told_apart(folder, other):
    replace_quantizer(folder, QUANTIZER.compile(find_target(other)), NVIDIA)
    with pytest.raises(bimetal.BackendError, match=f"is for {other}, not sm_80"):
        QUANTIZER.code_object(NVIDIA)


@pytest.mark.usefixtures("folder")
def test_a_kernel_that_is_not_listed_is_compiled_with_a_warning(caplog):
    other = find_target("gfx1201")
    assert QUANTIZER.code_object(other) == QUANTIZER.compile(other)
    assert "built for gfx1100, sm_80, has no gfx1201 object of quantize" in caplog.text


@pytest.mark.usefixtures("folder", "no_compiler")
def test_a_kernel_that_is_not_listed_and_no_compiler():
    with pytest.raises(bimetal.BackendError, match=r"has no gfx1201 object of quantize.*, and BIMETAL_AMD_COMPILER"):
        QUANTIZER.code_object(find_target("gfx1201"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arch": "../gfx1100"}, "arch is '../gfx1100'"),
        ({"kernel": "/tmp/gemm"}, "kernel is '/tmp/gemm'"),
        ({"sha256": "../" + "0" * 61}, "sha256 is '../0"),
        ({"macros": 5}, "macros is 5"),
        ({"file": "other.hsaco"}, "unknown key 'file'"),
        ({"sha256": "a" * 64}, "an earlier entry gives another object"),
    ],
    ids=str,
)
def test_a_bad_entry_is_placed(folder, change, message):
    manifest = folder / "manifest.yaml"
    entry = yaml.safe_load(manifest.read_text())["objects"][0]
    manifest.write_text(f"version: 1\nobjects:\n- {entry}\n- {entry | change}\n")
    assert f"{manifest}:4: " in assert_refused(message, FileError)


def test_a_later_format_is_neither_read_nor_overwritten(folder, capsys):
    (folder / "manifest.yaml").write_text("version: 2\n")
    assert_refused("version is 2; this release reads version 1", FileError)
    assert main(["build", "--arch", "gfx1100", "--out", str(folder)]) == 1
    assert "version is 2" in capsys.readouterr().err
    assert (folder / "manifest.yaml").read_text() == "version: 2\n"


def test_two_builds_into_one_folder_keep_each_others_kernels(tmp_path):
    first, second = Bundle(tmp_path), Bundle(tmp_path)
    for bundle, target in ((first, TARGET), (second, NVIDIA)):
        bundle.add(target, *QUANTIZER.identity(target), QUANTIZER.compile(target), "some compiler")
    first.save()
    second.save()
    first.save()
    assert Bundle.read(tmp_path).architectures == [TARGET.name, NVIDIA.name]


def test_a_folder_that_is_no_bundle(tmp_path, monkeypatch):
    monkeypatch.setenv("BIMETAL_BUNDLE", str(tmp_path))
    assert_refused("BIMETAL_BUNDLE names .* manifest.yaml cannot be read", FileError)


def test_an_unknown_architecture_builds_nothing(tmp_path, capsys):
    assert main(["build", "--arch", "gfx1100", "--arch", "gfx803", "--out", str(tmp_path / "out")]) == 1
    assert "'gfx803' is not supported" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_saving_does_not_write_through_a_link(tmp_path):
    outside, folder = tmp_path / "outside", tmp_path / "bundle"
    outside.write_text(kept := "version: 1\nobjects: []  # kept")
    folder.mkdir()
    (folder / "manifest.yaml").symlink_to(outside)
    Bundle(folder).save()
    assert outside.read_text() == kept
    assert yaml.safe_load((folder / "manifest.yaml").read_text())["objects"] == []
