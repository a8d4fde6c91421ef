"""explain, info and demo."""

import importlib.util
import re
import socket
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import bimetal
from bimetal.backends.errors import BackendError
from bimetal.cli import info, main
from bimetal.tools.demo import layers as demo_layers
from bimetal.tools.demo import model as demo_model
from bimetal.tools.demo import show

TILE = "{loop: mma, m: 32, n: 64, k: 128, warps_m: 1, warps_n: 4, stages: 3, split_k: 2}"


@pytest.fixture
def no_gpu(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    bimetal.reload_configs()
    yield
    bimetal.reload_configs()


@pytest.fixture
def overlay(no_gpu, monkeypatch):
    path = Path("mine.yaml")
    path.write_text(f"version: 1\narch: sm_89\nrows:\n  - {{dtype: fp8, m: [1, 64], processors: 58, tile: {TILE}}}\n")
    monkeypatch.setenv("BIMETAL_CONFIGS", str(path))
    return path


def output(capsys, command, status=0):
    assert main(command.split()) == status
    printed = capsys.readouterr()
    return printed.out + printed.err


def test_explain_says_which_chip_it_assumes(no_gpu, capsys):
    text = output(capsys, "explain 300 4000 4000")
    assert "an H100 is assumed" in text
    assert "loop: wgmma" in text
    assert "the cost model" in text


def test_explain_names_the_row(overlay, capsys):
    text = output(capsys, "explain 64 128 1024 --dtype fp8 --arch sm_89 --processors 58 --batch 3")
    for part in (TILE, "the row at mine.yaml:4", "128 per block", "24: 12 tiles x 2 slices of K"):
        assert part in text
    assert "the cost model" in output(capsys, "explain 64 128 1024 --dtype fp8 --arch sm_89")


def test_explain_knows_the_grouped_gemm_and_the_moe_layer(capsys):
    text = output(capsys, "explain 2048 512 512 --experts 64 --arch gfx942")
    assert re.search(
        r"expected +32.0 tokens for each of 64 experts\ntile .*m: 64,.*blocks +at most 760", text, re.DOTALL
    )
    text = output(capsys, "explain 1 1536 2048 --experts 128 --top 8 --dtype fp8_block --arch sm_90a")
    assert re.search(r"of 8 experts\nup +M=8 N=1536 K=2048\n.*n: 256.*down +M=8 N=2048 K=768", text, re.DOTALL)
    assert "no --experts" in output(capsys, "explain 1 2 1 --top 2", 1)
    assert "must be even" in output(capsys, "explain 1 3 1 --top 2 --experts 4", 1)
    assert "I is 192" in output(capsys, "explain 1 384 128 --top 2 --experts 4 --dtype fp8_block", 1)


def test_explain_refuses_what_no_chip_can_do(capsys):
    assert "gfx90a has no FP8" in output(capsys, "explain 1 1 1 --dtype fp8 --arch gfx90a", 1)
    assert "'sm_70' is not supported" in output(capsys, "explain 1 1 1 --arch sm_70", 1)


@pytest.mark.parametrize(
    ("command", "message"),
    [("explain 1 0 1", "argument N: '0' is not an integer from 1"), ("bench --weights 4096", "write NxK")],
)
def test_a_bad_size_is_named(capsys, command, message):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["bench", "tune --weights 64x64"])
def test_measuring_needs_a_gpu(no_gpu, capsys, command):
    assert "this needs a GPU" in output(capsys, command, 1)
    assert list(Path().iterdir()) == []


def test_info_shows_what_is_in_use(overlay, capsys, monkeypatch):
    monkeypatch.setenv("BIMETAL_CACHE_DIR", "elsewhere")
    text = output(capsys, "info")
    for part in (bimetal.__version__, torch.__version__, "NVRTC", "elsewhere (0 kernels", "mine.yaml (sm_89: 1 rows"):
        assert part in text


def test_info_survives_every_missing_piece(overlay, capsys, monkeypatch):
    def absent(*_):
        raise BackendError("install it")

    overlay.write_text("version: 9\n")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(info, "require_gpu", absent)
    monkeypatch.setattr(info, "find_compiler", absent)
    monkeypatch.setattr(info, "installed_version", lambda _: None)
    text = output(capsys, "info")
    assert text.count("unavailable: install it") == 3
    assert "pip install 'bimetal[nvidia]'" in text
    assert "mine.yaml:1: version is 9" in text


@pytest.mark.needs("hardware")
def test_info_and_explain_find_the_gpu(backend, capsys):
    assert backend.gpu.name in output(capsys, "info")
    assert backend.gpu.name in output(capsys, "explain 1 64 64")


def demo_errors(text):
    return [float(cell.strip(" %")) for line in text.splitlines() for cell in line.split("|") if cell.endswith("% ")]


def test_demo_without_transformers_uses_generated_data(no_gpu, capsys, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "transformers" else find_spec(name))
    text = output(capsys, "demo")
    assert "generated data, because transformers is not installed" in text
    assert [0.5 < error < 5 for error in demo_errors(text)] == [True] * 6


def test_demo_offline_does_not_retry_and_uses_generated_data(no_gpu, capsys, monkeypatch):
    waits = []

    def no_network(*_, **__):
        raise socket.gaierror("no network")

    from huggingface_hub import close_session

    close_session()  # an earlier test's open connection would need no name look-up
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    monkeypatch.setattr("time.sleep", waits.append)
    assert f"generated data, because {demo_model.MODEL} could not be fetched" in output(capsys, "demo")
    assert waits == []


def test_demo_runs_a_model_and_saves_its_own_activations(no_gpu, capsys, monkeypatch):
    from transformers import BatchEncoding, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 3}
    model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=16, attention_bias=True, **sizes)), torch.arange(5)[None]

    def tokenizer(*_, **__):
        return BatchEncoding({"input_ids": ids})

    tokenizer.decode = lambda new, **_: f"{len(new)} new"
    model.generation_config.eos_token_id = None
    monkeypatch.setattr(demo_model, "load_model", lambda: (model, tokenizer))
    first = output(capsys, "demo --save-layers block.safetensors --new-tokens 3")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in first.splitlines() if "| 3 new" in line]
    assert [row[0] for row in rows] == ["bf16", "int8", "fp8", "fp8_block"]
    expected = model(ids, labels=ids).loss.exp().item()
    assert [float(row[3]) for row in rows] == pytest.approx([expected] * 4, rel=0.01)
    second = output(capsys, "demo --layers block.safetensors")
    assert "7 on its activations" in second
    assert len(demo_errors(first)) == 14
    assert sorted(demo_errors(first)) == sorted(demo_errors(second))

    layers = {layer.name: layer for layer in demo_layers.read_layers(Path("block.safetensors"), 8)}
    given = model.model.layers[1].input_layernorm(model(ids, output_hidden_states=True).hidden_states[1][0])
    assert torch.equal(layers["layers.1.self_attn.q_proj"].input, given.bfloat16())
    assert layers["layers.1.self_attn.q_proj"].bias.shape == (32,)


def test_demo_checks_its_text_and_prompt_first(no_gpu, capsys):
    Path("empty.txt").touch()
    assert output(capsys, "demo --text empty.txt", 1).startswith("bimetal demo: --text is empty.txt")
    assert output(capsys, "demo --prompt=", 1).startswith("bimetal demo: --prompt is ''")


def test_demo_reads_any_checkpoint(no_gpu, capsys):
    tensors = {"embed.weight": torch.randn(9, 8), "norm.weight": torch.ones(8), "ids": torch.ones(2, 2).long()}
    save_file(tensors | {"fc.weight": torch.randn(5, 33).half(), "fc.bias": torch.ones(33)}, "model.safetensors")
    text = output(capsys, "demo --layers model.safetensors --max-layers 1")
    assert "1 on random" in text
    assert text.count("| 64x5x33") == len(demo_errors(text)) == 2


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (None, "it must be a safetensors file"),
        ({"norm.weight": torch.ones(8)}, "has no 2-D weights"),
        (
            {"fc.weight": torch.ones(4, 8), "fc.input": torch.ones(3, 4)},
            "fc.input has shape [3, 4]; it must be [..., 8]",
        ),
        ({"fc.weight": torch.full((4, 8), torch.nan)}, "FAILED: fc in int8 is not finite"),
    ],
)
def test_demo_says_what_is_wrong_with_a_file(no_gpu, capsys, tensors, message):
    Path("file").write_text("text")
    if tensors:
        save_file(tensors, "file")
    assert message in output(capsys, "demo --layers file", 1)


@pytest.mark.needs("gpu")
def test_demo_shows_the_tile_and_agrees_with_the_cpu(backend, capsys, monkeypatch):
    if backend.is_emulated:
        monkeypatch.setattr(show.Rig, "capture", lambda *_: lambda: 1.0)
    assert show.show_layers(
        [demo_layers.Layer.of("fc", torch.randn(48, 128), None, torch.randn(3, 128))], backend.device
    )
    row = next(line for line in capsys.readouterr().out.splitlines() if "int8" in line)
    assert "mma " in row
    assert "equal" in row
