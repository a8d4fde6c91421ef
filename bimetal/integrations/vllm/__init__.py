"""The vLLM plugin: see docs/serving.md. This module imports no vLLM, so that `bimetal info` can ask it too."""

import logging
import os
from typing import NamedTuple

from bimetal.backends.targets import nvidia_name

# Where the plugin is on unless it is turned off: the chips on which benchmarks/serving.py has shown that it is faster.
DEFAULT_CHIPS = frozenset({"sm_90a"})
# The plugin reaches into vLLM, so each of these has been through its tests.
KNOWN_RELEASES = ("0.26", "0.35", "0.36")

log = logging.getLogger("vllm.bimetal")  # under vLLM's own, which has the handlers


class Verdict(NamedTuple):
    is_on: bool
    reason: str
    level: int = logging.DEBUG


def decide(vllm_version: str, chip: str) -> Verdict:
    setting, allowed = os.environ.get("BIMETAL_VLLM", ""), os.environ.get("VLLM_PLUGINS", "bimetal")
    if setting not in ("", "0", "1"):
        return Verdict(False, f"BIMETAL_VLLM is {setting!r}; it must be 0 or 1", logging.WARNING)
    if setting == "0":
        return Verdict(False, "BIMETAL_VLLM is 0")
    if "bimetal" not in allowed.split(","):
        return Verdict(False, "VLLM_PLUGINS does not name bimetal")
    if not setting and chip not in DEFAULT_CHIPS:
        return Verdict(False, f"it has not been measured faster on {chip}; BIMETAL_VLLM=1 turns it on")
    if ".".join(vllm_version.split(".")[:2]) not in KNOWN_RELEASES:
        return Verdict(False, f"it knows vLLM {', '.join(KNOWN_RELEASES)}, and not {vllm_version}", logging.WARNING)
    return Verdict(True, "BIMETAL_VLLM is 1" if setting else f"it was measured faster on {chip}")


def _chip() -> str:
    """Asks NVML, by way of vLLM. A process that has started CUDA can no longer fork its workers."""
    from vllm.platforms import current_platform

    if current_platform.is_cuda():
        return nvidia_name(current_platform.get_device_capability().to_int())
    return str(current_platform.device_name)


def register() -> None:
    """The entry point. vLLM calls it in each of its processes, and would stop at an exception."""
    try:
        from vllm import __version__

        if not (verdict := decide(__version__, _chip())).is_on:
            log.log(verdict.level, "bimetal's plugin is off: %s", verdict.reason)
            return
        from bimetal.integrations.vllm.hooks import install

        install()
    except Exception:
        log.warning("bimetal's plugin is off, since it failed to register", exc_info=True)
