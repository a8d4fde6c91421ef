"""The demo's whole model, in bf16 and under each scheme: weight memory, perplexity and a few generated words."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import bimetal
from bimetal.backends.selector import find_gpu
from bimetal.tools.output import progress, say, table

_WINDOW, _MAX_TOKENS = 1024, 8192
PROMPT = "A thermostat works by"
# Abraham Lincoln, 1863; in the public domain.
GETTYSBURG_ADDRESS = Path(__file__).with_name("gettysburg.txt").read_text(encoding="utf-8").strip()


def weight_bytes(model: Any) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@torch.no_grad()
def perplexity(model: Any, token_ids: Tensor) -> float:
    """Over windows that share no context."""
    windows = [window for window in token_ids[0].split(_WINDOW) if len(window) > 1]
    losses = [
        functional.cross_entropy(model(window[None]).logits[0, :-1].float(), window[1:], reduction="none")
        for window in windows
    ]
    return float(torch.cat(losses).mean().exp())


def read_text(path: Path | None) -> str:
    if path is None:
        return GETTYSBURG_ADDRESS
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MAX_TOKENS * 16)
    if len(text.split()) < 2:
        raise ValueError(f"--text is {path}; it must be a file with at least two words")
    return text


def show_model(original: Any, tokenizer: Any, device: torch.device, text: str, prompt: str, new_tokens: int) -> bool:
    """Says whether every perplexity was finite."""
    text_ids, start = (
        tokenizer(each, return_tensors="pt", truncation=True, max_length=_MAX_TOKENS).input_ids.to(device)
        for each in (text, prompt)
    )
    gpu = find_gpu(device)
    schemes = ["int8"] if gpu and not gpu.target.fp8_types else list(bimetal.nn.SCHEMES)
    rows, is_sound = [], True
    for scheme in progress(["bf16", *schemes], "models"):
        model = copy.deepcopy(original).to(device)
        if scheme != "bf16":
            bimetal.quantize_(model, scheme)
        ids = model.generate(start, attention_mask=torch.ones_like(start), max_new_tokens=new_tokens, do_sample=False)
        words = " ".join(tokenizer.decode(ids[0, start.shape[1] :], skip_special_tokens=True).split())
        score = perplexity(model, text_ids)
        is_sound &= score < torch.inf
        rows.append([scheme, words, f"{weight_bytes(model) / 1e6:.0f}", f"{score:.2f}"])
    say(f"\n{table(['model', f'{prompt} ...', 'weights, MB', 'perplexity'], rows, text_columns=2)}\n")
    title = "the Gettysburg Address" if text == GETTYSBURG_ADDRESS else "the text"
    say(f"Perplexity is on {text_ids.shape[1]} tokens of {title}. The embedding stays in bf16.")
    if not is_sound:
        say("FAILED: a perplexity is not finite")
    return is_sound
