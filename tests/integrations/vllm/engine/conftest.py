"""Sets up the process before vLLM is imported. Each engine then runs in a fork of it: see engines.py."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import tomllib

ROOT = Path(__file__).parents[4]
SCRATCH = Path(tempfile.mkdtemp(prefix="bimetal-vllm-"))

os.environ |= {
    # Left to itself, vLLM reports its use, and asks the network for this machine's address.
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # With no device in sight, vLLM lets Triton run without a driver.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
    "VLLM_CACHE_ROOT": str(SCRATCH / "cache"),
    "VLLM_RPC_BASE_PATH": str(SCRATCH),  # it leaves its sockets behind
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_VEC_ISA_OK": "1",  # or it would run a C++ compiler to find out
}


def _install_entry_points():
    """This checkout's, as pip would write them, and the stand-in's. They hide those of an installed bimetal."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    groups["vllm.platform_plugins"] = {"stand_in": f"{__package__}.stand_in:name"}
    (folder := SCRATCH / "bimetal-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: bimetal\nVersion: 0\n")
    sections = (
        f"[{group}]\n{name} = {target}\n" for group, points in groups.items() for name, target in points.items()
    )
    (folder / "entry_points.txt").write_text("".join(sections))
    sys.path.insert(0, str(SCRATCH))


_install_entry_points()


def pytest_unconfigure():
    shutil.rmtree(SCRATCH)
