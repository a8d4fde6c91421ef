"""When the plugin is on, and what `bimetal info` says of that."""

import logging
import sys

import pytest

from bimetal.cli import info, main
from bimetal.integrations import vllm as plugin


@pytest.fixture(autouse=True)
def _with_any_plugin(monkeypatch):
    monkeypatch.delenv("VLLM_PLUGINS", raising=False)


@pytest.mark.parametrize(
    ("setting", "version", "chip", "is_on", "warns"),
    [
        ("", "0.36.0", "sm_90a", True, False),
        ("", "0.26.1rc1+cu129", "sm_90a", True, False),
        ("", "0.36.0", "sm_100", False, False),
        ("", "0.36.0", "gfx942", False, False),
        ("0", "0.36.0", "sm_90a", False, False),
        ("1", "0.36.0", "gfx942", True, False),
        ("yes", "0.36.0", "sm_90a", False, True),
        ("", "0.360.0", "sm_90a", False, True),
        ("1", "dev", "sm_90a", False, True),
        ("", "9.9.9", "sm_80", False, False),  # it would be off anyway, so nothing is amiss
    ],
)
def test_decision(setting, version, chip, is_on, warns, monkeypatch):
    monkeypatch.setenv("BIMETAL_VLLM", setting)
    verdict = plugin.decide(version, chip)
    assert (verdict.is_on, verdict.level == logging.WARNING) == (is_on, warns)


@pytest.mark.parametrize(
    ("version", "variables", "line"),
    [
        (None, {}, "not installed"),
        ("0.36.0", {"BIMETAL_VLLM": "1"}, "0.36.0; the plugin is on: BIMETAL_VLLM is 1"),
        ("0.36.0", {"BIMETAL_VLLM": "1", "VLLM_PLUGINS": "other"}, "0.36.0; the plugin is off: VLLM_PLUGINS does not"),
        ("0.36.0", {}, "0.36.0; the plugin is off: it has not been measured faster on cpu"),
        ("0.9.0", {"BIMETAL_VLLM": "1"}, "0.9.0; the plugin is off: it knows vLLM 0.26"),
    ],
)
def test_info(version, variables, line, monkeypatch, capsys):
    monkeypatch.setattr(info, "installed_version", {"vllm": version}.get)
    monkeypatch.setattr(info, "find_gpu", lambda _: None)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["info"]) == 0
    assert f"\n{'vllm':<17} {line}" in capsys.readouterr().out


def test_a_vllm_that_cannot_be_imported_is_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", None)
    plugin.register()
    assert "failed to register" in caplog.text
