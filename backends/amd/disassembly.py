"""AMD machine code as text, from LLVM's disassembler."""

import re
import shutil
import subprocess

from ..errors import BackendError
from .compilers import llvm_programs

Listing = dict[int, str]  # instructions, by address


def find_disassembler() -> str | None:
    return next(filter(None, map(shutil.which, llvm_programs("llvm-objdump"))), None)


def disassemble(image: bytes, program: str) -> Listing:
    run = subprocess.run([program, "-d", "-"], input=image, capture_output=True)
    if run.returncode:
        raise BackendError(f"{program} could not read a code object: {run.stderr.decode(errors='replace')}")
    return {int(address, 16): text for text, address in re.findall(r"\t(.*?)\s*// ([0-9A-F]+):", run.stdout.decode())}
