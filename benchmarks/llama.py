"""Tokens per second of a Llama-3-8B-shaped model in bf16 and in 8 bits, all compiled alike.

The decoder layer is compiled once with fullgraph=True, and each step, from embedding to next token, is one CUDA graph.
The case `generate` is transformers' own, with nothing compiled.
Every scheme and case has a process of its own. They compile together, and are then timed one at a time.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from llama_worker import work

FLOATS, OURS, TORCHAO = ["bf16", "bf16_fused"], ["int8", "fp8", "fp8_block"], ["torchao_int8", "torchao_fp8"]


def case(text: str) -> str:
    if not re.fullmatch(r"decode:[1-9]\d*|prefill:(?!1$)[1-9]\d*|generate|whole", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} must be decode:BATCH, prefill:TOKENS (2 or more), generate or whole"
        )
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    schemes = [*FLOATS, *OURS, *(TORCHAO if importlib.util.find_spec("torchao") else [])]
    add("--schemes", nargs="+", choices=[*FLOATS, *OURS, *TORCHAO], default=schemes, help="what the layers are")
    cases = ["decode:1", "decode:32", "prefill:4096", "generate", "whole"]
    add("--cases", nargs="+", type=case, default=cases, help="'generate' is eager; 'whole' only checks for one graph")
    add("--layers", type=int, default=32, help="decoder layers")
    add("--context", type=int, default=512, help="tokens in each sequence's KV cache when decoding")
    add("--steps", type=int, default=32, help="decode steps in a round")
    add("--rounds", type=int, default=5, help="the median round is reported")
    add("--size", choices=["8b", "tiny"], default="8b", help="tiny is for trying this script on a CPU")
    add("--compile-seconds", type=float, default=600, help="a process that is not ready by then is dropped")
    add("--json", type=Path, metavar="FILE", help="write the results here, again after each one")
    arguments = parser.parse_args()
    if min(arguments.layers, arguments.steps, arguments.rounds) < 1 or arguments.context < arguments.steps:
        parser.error("--layers, --steps and --rounds must be at least 1, and --context at least --steps")
    return arguments


class Worker:
    def __init__(self, settings: dict[str, Any], scheme: str, case: str) -> None:
        self.name, self.facts = f"{case:13} {scheme:13}", {"scheme": scheme, "case": case}
        self.pipe, its_end = multiprocessing.Pipe()
        job = argparse.Namespace(**settings, **self.facts)
        self.process = multiprocessing.get_context("spawn").Process(target=work, args=(job, its_end))
        self.process.start()

    def hear(self, seconds: float) -> bool:
        """Adds the next report to `facts`, and says whether it was good."""
        try:
            self.facts |= self.pipe.recv() if self.pipe.poll(max(seconds, 0)) else {"error": "out of time"}
        except (EOFError, ConnectionError):
            self.facts["error"] = "the process ended without a word"
        if "error" in self.facts:
            print(f"{self.name} FAILED: {self.facts['error']}", flush=True)
            self.stop()
        return "error" not in self.facts

    def stop(self) -> None:
        self.process.kill()
        self.process.join()


def run(arguments: argparse.Namespace, settings: dict[str, Any], workers: list[Worker]) -> None:
    def save() -> None:
        if arguments.json:
            results = {"version": 1, "settings": settings, "results": [worker.facts for worker in workers]}
            arguments.json.write_text(json.dumps(results, indent=1))

    save()
    start, ready = time.monotonic(), []
    for worker in workers:
        if worker.hear(start + arguments.compile_seconds - time.monotonic()):
            seconds, facts = time.monotonic() - start, worker.facts
            checked = f", {facts['from_eager']:.1%} from eager" if "from_eager" in facts else ""
            print(f"{worker.name} ready by {seconds:.0f} s{checked}", flush=True)
            if facts["case"] == "whole":
                worker.stop()
            else:
                ready.append(worker)
    save()

    if ready:
        facts = ready[0].facts
        versions = ", ".join(f"{name} {facts[name]}" for name in ("bimetal", "torch", "transformers"))
        print(f"\n{facts['device']}; {versions}; {arguments.layers} layers, context {arguments.context}", flush=True)
    bf16_ms = {}
    for worker in ready:
        if worker.process.is_alive():
            worker.pipe.send("your turn")
        if worker.hear(arguments.compile_seconds):
            facts = worker.facts
            if facts["scheme"] == "bf16":
                bf16_ms[facts["case"]] = facts["ms"]
            gain = f"{bf16_ms[facts['case']] / facts['ms']:6.2f}x" if facts["case"] in bf16_ms else ""
            print(f"{worker.name} {facts['ms']:9.3f} ms {facts['tokens_per_s']:9.1f} tokens/s {gain}", flush=True)
        worker.stop()
        save()


def main() -> int:
    arguments = parse_arguments()
    settings = {name: getattr(arguments, name) for name in ("size", "layers", "context", "steps", "rounds")}
    schemes = sorted(arguments.schemes, key=lambda scheme: scheme != "bf16")
    only_for = {"whole": OURS, "generate": ["bf16", *OURS]}
    jobs = [(scheme, case) for scheme in schemes for case in arguments.cases if scheme in only_for.get(case, schemes)]
    # The processes already fill the cores, so a pool of compilers for each would only slow them.
    os.environ.update({"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"} | dict(os.environ))
    workers = [Worker(settings, *job) for job in jobs]
    try:
        run(arguments, settings, workers)
    finally:
        for worker in workers:
            worker.stop()
    return int(any("error" in worker.facts for worker in workers))


if __name__ == "__main__":
    sys.exit(main())
