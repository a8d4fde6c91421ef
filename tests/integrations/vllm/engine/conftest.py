"""Sets up the process before vLLM is imported. Each engine then runs in a fork of it: see engines.py."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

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


def _install_stand_in():
    """vLLM finds a platform only by an entry point. It finds our plugin by that of the installed bimetal."""
    (folder := SCRATCH / "stand_in-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: stand_in\nVersion: 0\n")
    (folder / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nstand_in = {__package__}.stand_in:name\n")
    sys.path.insert(0, str(SCRATCH))


_install_stand_in()


def pytest_unconfigure():
    shutil.rmtree(SCRATCH)
