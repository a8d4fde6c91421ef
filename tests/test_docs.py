"""The examples in the documentation run, and its links lead somewhere.

A page's `python` blocks run in order, in one namespace, on the CPU. Its `python gpu` blocks run in another, on each GPU
backend; for the emulator, "cuda" is read as "cpu". Blocks marked `py` are not run.
"""

import re
from pathlib import Path

import pytest
import torch

import bimetal

ROOT = Path(__file__).parents[1]
PAGES = {path.relative_to(ROOT).as_posix(): path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
FENCE = re.compile(r"^```([^\n]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, kind, device="cuda"):
    """Each is compiled with its own line numbers, so that a traceback points into the page."""
    text = PAGES[page].read_text(encoding="utf-8").replace('"cuda"', f'"{device}"')
    found = (block for block in FENCE.finditer(text) if block[1].strip() == kind)
    return [compile("\n" * text.count("\n", 0, block.start(2)) + block[2], PAGES[page], "exec") for block in found]


def run(codes):
    torch.manual_seed(0)
    namespace = {"torch": torch, "bimetal": bimetal, "__name__": "example"}
    for code in codes:
        exec(code, namespace)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_examples(page):
    run(blocks(page, "python"))


@pytest.mark.needs("gpu")
def test_gpu_examples(backend):
    examples = [blocks(page, "python gpu", backend.device.type) for page in PAGES]
    assert any(examples)
    for codes in examples:
        run(codes)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", PAGES[page].read_text(encoding="utf-8")))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose):
        file, _, anchor = link.partition("#")
        path = PAGES[page].parent / file if file else PAGES[page]
        assert path.exists(), link
        assert not anchor or anchor in anchors(path), link


def test_the_pages_that_the_source_names_exist():
    folders = ("backends", "bimetal", "configs", "cuda", "hip")
    files = (
        path for name in folders for path in (ROOT / name).rglob("*.*") if path.is_file() and path.suffix != ".pyc"
    )
    named = {page for path in files for page in re.findall(r"docs/\w+\.md", path.read_text(encoding="utf-8"))}
    assert named <= set(PAGES)
