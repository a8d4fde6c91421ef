"""The test run's options, its isolation from the user's settings, and the rule on skipping.

They are here and not in tests/, because pytest takes the `hip` of `--backend hip` for the folder of that name until it
knows the option, and from there it finds only this file.
"""

import os
import re
from pathlib import Path

import pytest

KERNEL_CACHE = Path(__file__).parent / ".build" / "kernels"


def pytest_addoption(parser):
    add = parser.getgroup("bimetal").addoption
    add("--backend", action="append", choices=["cpu", "cuda", "hip"], help="where op tests run; may be repeated")
    add("--cases", type=int, default=60, help="random cases for each backend in test_properties.py")
    add("--first-seed", type=int, default=0, help="gives test_properties.py other cases")
    add("--calls", type=int, default=640, help="calls for each backend in test_stress.py")
    add("--every-kernel", action="store_true", help="compile all kernels where a sample of alike ones is the default")
    add("--kernel-cache", type=Path, default=KERNEL_CACHE, help="where the tests keep compiled kernels")


def pytest_configure(config):
    """Workers and child processes inherit all of this."""
    for name in list(os.environ):
        if name.startswith(("BIMETAL_", "AITER_")) and name != "BIMETAL_EMULATOR_CACHE":
            del os.environ[name]
    os.environ["BIMETAL_CACHE_DIR"] = str(config.getoption("kernel_cache").expanduser().absolute())
    os.environ["BIMETAL_TEST_EVERY_KERNEL"] = "1" * config.getoption("every_kernel")
    os.environ["PATH"] = os.pathsep.join([str(KERNEL_CACHE.with_name("llvm") / "path"), os.environ["PATH"]])
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"


def _fail_unless_for_a_gpu(report):
    if report.skipped and not hasattr(report, "wasxfail") and not re.search(r"needs .*GPU", report.longrepr[2]):
        report.outcome = "failed"
        report.longrepr = "{}:{}: {}. Only the lack of a GPU may skip a test".format(*report.longrepr)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_unless_for_a_gpu((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_unless_for_a_gpu((yield))
