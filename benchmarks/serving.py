"""vLLM with bimetal's plugin beside stock vLLM, on one GPU: speed, GPU time, perplexity and the time to start.

Speed is of models with Llama 3 8B's and Qwen3-30B-A3B's layers, random weights and a small vocabulary. The two engines
of a pair start together, and are timed in turns. Perplexity is of a real checkpoint, on this project's manual.
"""

import argparse
import contextlib
import json
import multiprocessing
import re
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import serving_worker as worker

from bimetal.tools.output import grouped, number, table

ROOT = Path(__file__).parents[1]
_COMMON = {"num_attention_heads": 32, "head_dim": 128, "vocab_size": 8192, "max_position_embeddings": 32768}
_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 32}
_QWEN = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 48}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS: dict[str, dict[str, Any]] = {
    "llama": _COMMON | _LLAMA | {"hidden_size": 4096, "num_key_value_heads": 8, "intermediate_size": 14336},
    "qwen_moe": _COMMON | _QWEN | {"hidden_size": 2048, "num_key_value_heads": 4} | _EXPERTS,
}
SCHEMES = ["int8", "fp8", "fp8_block"]
PASSAGES, PASSAGE_TOKENS = 16, 1024
KV_CACHE_BYTES = 2 << 30

Row = dict[str, Any]  # a figure of stock vLLM, and ours


def case(text: str) -> str:
    if not re.fullmatch(r"(decode|prefill):[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} must be decode:BATCH or prefill:TOKENS")
    return text


def parse_arguments(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add, models = parser.add_argument, [*MODELS, "real"]
    add("--models", nargs="+", choices=models, default=models, help="'real' is --checkpoint, for its perplexity")
    add("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES, help="what the layers are")
    add("--cases", nargs="+", type=case, default=["decode:1", "decode:32", "prefill:4096"], help="what is timed")
    add("--checkpoint", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a float model's name or folder")
    add("--steps", type=int, default=64, help="decode steps in a round")
    add("--rounds", type=int, default=5, help="the median round is reported")
    add("--eager", action="store_true", help="without compilation or CUDA graphs, for a quick trial")
    add("--folder", type=Path, default=ROOT / ".build" / "serving", help="where the models are written")
    add("--json", type=Path, metavar="FILE", help="write the results here, again after each pair")
    arguments = parser.parse_args(words)
    if min(arguments.steps, arguments.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    return arguments


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))  # this one starts neither CUDA nor threads


@contextlib.contextmanager
def pair(folder: Path, **settings: Any) -> Iterator[tuple[Callable[..., list[Any]], Row]]:
    """Yields what calls a function in each engine in turn, and their times to start."""
    with new_process() as stock, new_process() as ours:
        engines, settings = (stock, ours), settings | {"kv_cache_memory_bytes": KV_CACHE_BYTES}
        starts = [engine.submit(worker.start, engine is ours, folder, **settings) for engine in engines]
        facts = [start.result() for start in starts]
        seconds = [each.pop("start_s") for each in facts]
        yield lambda *call: [engine.submit(*call).result() for engine in engines], row("start", "s", seconds) | facts[1]


def row(case: str, unit: str, figures: list[float]) -> Row:
    return {"case": case, "unit": unit, "stock": figures[0], "ours": figures[1]}


def speed(folder: Path, model: str, scheme: str, arguments: argparse.Namespace) -> Iterator[Row]:
    worker.write_random_model(folder, MODELS[model], scheme)
    sizes = grouped((each.split(":") for each in arguments.cases), lambda words: words[0])
    batches, prompts = ([int(size) for _, size in sizes.get(kind, [(kind, 1)])] for kind in ("decode", "prefill"))
    length = max(*prompts, worker.CONTEXT + arguments.steps) + 2
    settings = {"max_model_len": length, "max_num_batched_tokens": max(length, max(batches) * worker.CONTEXT)}
    settings |= {"max_num_seqs": max(batches), "compilation_config": {"cudagraph_capture_sizes": batches}}
    with pair(folder, is_random=True, enforce_eager=arguments.eager, **settings) as (ask, start):
        yield start
        for each in arguments.cases:
            rounds = [ask(worker.step_seconds, each, arguments.steps, False) for _ in range(arguments.rounds)]
            yield row(each, "ms", [1e3 * statistics.median(times) for times in zip(*rounds, strict=True)])
        # Last, because a profiler leaves launches slower.
        for each in arguments.cases if start["device"] != "cpu" else ():
            yield row(each, "GPU ms", [1e3 * time for time in ask(worker.step_seconds, each, arguments.steps, True)])


def quality(folder: Path, model: str, scheme: str, arguments: argparse.Namespace) -> Iterator[Row]:
    text = "\n".join(page.read_text("utf-8") for page in sorted(ROOT.glob("docs/*.md")))
    with new_process() as process:
        tokens = process.submit(worker.write_real_model, folder, arguments.checkpoint, scheme, text).result()
    passages = [tokens[index * PASSAGE_TOKENS :][:PASSAGE_TOKENS] for index in range(PASSAGES)]
    settings = {"max_model_len": PASSAGE_TOKENS + 1, "max_num_seqs": 2, "max_num_batched_tokens": 2 * PASSAGE_TOKENS}
    with pair(folder, is_random=False, enforce_eager=arguments.eager, **settings) as (ask, start):
        yield start
        yield row(f"{sum(map(len, passages)) - PASSAGES} tokens", "perplexity", ask(worker.perplexity, passages))


def report(rows: list[Row]) -> str:
    """Less is better in every unit, so a gain is stock's figure over ours."""
    lines = []
    for (model, case, unit), same in grouped(rows, lambda row: (row["model"], row["case"], row["unit"])).items():
        gains = [row["stock"] / row["ours"] for row in same]
        for row, gain in zip(same, gains, strict=True):
            lines.append(
                [model, case, unit, row["scheme"], *(number(x, ".3f") for x in (row["stock"], row["ours"], gain))]
            )
        lines.append([model, case, unit, "geometric mean", "", "", number(statistics.geometric_mean(gains), ".3f")])
    title = f"{rows[0]['device']}, vLLM {rows[0]['vllm']}"
    return f"{title}\n{table(['Model', 'Case', 'Unit', 'Scheme', 'Stock', 'bimetal', 'Gain'], lines, text_columns=4)}"


def main(words: list[str] | None = None) -> None:
    arguments, rows = parse_arguments(words), []
    for model in arguments.models:
        for scheme in arguments.schemes:
            # vLLM's compile cache goes by the folder's name, so a second run has warm starts.
            (folder := arguments.folder / f"{model}-{scheme}").mkdir(parents=True, exist_ok=True)
            measure = quality if model == "real" else speed
            rows += [{"model": model, "scheme": scheme} | row for row in measure(folder, model, scheme, arguments)]
            if arguments.json:
                arguments.json.write_text(json.dumps({"version": 1, "results": rows}, indent=1))
            print(report(rows), flush=True)


if __name__ == "__main__":
    main()
