"""A save leaves the old model or the new one, under names that load."""

import copy
import itertools
import os
import shutil
import stat
from pathlib import Path

import pytest
import torch

import bimetal
from tests.checkpoints.test_checkpoints import Q_PROJ, edit_config, edit_tensors, tiny_llama


def model_of(seed, scheme="int8"):
    model = tiny_llama(num_hidden_layers=1)
    torch.manual_seed(seed)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    return bimetal.quantize_(model, scheme)


def contents(model):
    return {name: tensor.view(torch.uint8).numpy().tobytes() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("old_shards", ["100KB", "1GB"])
def test_a_save_that_is_killed_at_any_step(tmp_path, monkeypatch, old_shards):
    old, new, folder, moments = model_of(0), model_of(1, "fp8"), tmp_path / "model", []
    bimetal.save_pretrained(old, folder, max_shard_size=old_shards)
    (folder / "tokenizer.json").write_text("mine")

    def after_a_copy(step):
        def run(*arguments, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return step(*arguments, **options)

        return run

    with monkeypatch.context() as patched:
        for name in ("replace", "unlink", "rmdir"):
            patched.setattr(Path, name, after_a_copy(getattr(Path, name)))
        bimetal.save_pretrained(new, folder, max_shard_size="100KB")
    found = []
    for moment in moments:
        is_visible = (moment / "config.json").exists()  # to a loader that does not finish the save
        others = shutil.copytree(moment, moment.with_suffix(".seen"), ignore=shutil.ignore_patterns(".*"))
        assert not is_visible or contents(bimetal.from_pretrained(others)) in (contents(old), contents(new))
        found.append([contents(old), contents(new)].index(contents(bimetal.from_pretrained(moment))))
        assert (moment / "tokenizer.json").read_text() == "mine"
    assert [which for which, _ in itertools.groupby(found)] == [0, 1]
    assert len(found) > 8


@pytest.mark.parametrize("fatal", [1, 2, 4])
def test_an_interrupt_leaves_no_save_half_done(tmp_path, monkeypatch, fatal):
    old, new, count, replace = model_of(0), model_of(1), itertools.count(1), Path.replace
    bimetal.save_pretrained(old, tmp_path, max_shard_size="100KB")

    def interrupted(source, target):
        if next(count) == fatal:
            raise KeyboardInterrupt
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bimetal.save_pretrained(new, tmp_path, max_shard_size="100KB")
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]
    assert contents(bimetal.from_pretrained(tmp_path)) == contents(old if fatal == 1 else new)


@pytest.mark.parametrize("part", ["", "model.layers.0", Q_PROJ, "lm_head"])
def test_compiled_parts_are_saved_under_their_own_names(tmp_path, part):
    model = copy.deepcopy(plain := model_of(0))
    compiled = torch.compile(model.get_submodule(part), backend="eager")
    if part:
        model.set_submodule(part, compiled)
    bimetal.save_pretrained(model if part else compiled, tmp_path)
    assert contents(bimetal.from_pretrained(tmp_path)) == contents(plain)


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_every_file_follows_the_umask(tmp_path, request, umask):
    previous = os.umask(umask)
    request.addfinalizer(lambda: os.umask(previous))
    bimetal.save_pretrained(model_of(0), tmp_path, max_shard_size="100KB")
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.glob("[!.]*")} == {0o666 & ~umask}


def test_two_names_for_one_scale(tmp_path):
    bimetal.save_pretrained(model_of(0), tmp_path)
    edit_tensors(tmp_path, {f"{Q_PROJ}.weight_scale_inv": torch.ones(128, 1)})
    with pytest.raises(ValueError, match=r"q_proj.weight_scale and .*q_proj.weight_scale_inv are both stored"):
        bimetal.from_pretrained(tmp_path)


def test_an_activation_that_transformers_lacks(tmp_path):
    bimetal.save_pretrained(model_of(0), tmp_path)
    edit_config(tmp_path, lambda config: config.update(hidden_act="sillu"))
    with pytest.raises(ValueError, match=r"config.json: hidden_act is 'sillu'; it must be one that transformers"):
        bimetal.from_pretrained(tmp_path)


@pytest.mark.parametrize("scheme", ["int8", "fp8_block"])
def test_numbers_and_flags_in_quotes(tmp_path, scheme):
    def quote(value):
        return [*map(quote, value)] if isinstance(value, list) else str(value).lower()

    def edit(config):
        for group in config["quantization_config"]["config_groups"].values():
            for side in ("weights", "input_activations"):
                group[side] = {key: quote(value) for key, value in group[side].items()}

    bimetal.save_pretrained(model := model_of(0, scheme), tmp_path)
    edit_config(tmp_path, edit)
    loaded = bimetal.from_pretrained(tmp_path)
    assert (loaded.get_submodule(Q_PROJ).scheme, contents(loaded)) == (bimetal.nn.SCHEMES[scheme], contents(model))


def test_load_state_dict_refuses_impossible_scales_and_changes_nothing():
    layer = bimetal.nn.Linear(8, 2, scheme=bimetal.nn.Scheme(torch.int8, inputs="static"))
    before, state = contents(layer), layer.state_dict() | {"weight": torch.ones(2, 8, dtype=torch.int8)}
    for name, value in (("weight_scale", torch.nan), ("weight_scale", torch.inf), ("input_scale", 0)):
        with pytest.raises(RuntimeError, match=f"{name} .*; it must be (finite|positive)"):
            layer.load_state_dict(state | {name: torch.full_like(state[name], value)})
        assert contents(layer) == before
    layer.load_state_dict(state | {"weight_scale": torch.tensor([[0.0], [-1.0]])})
    assert layer(torch.ones(8)).tolist() == [0, -8]
