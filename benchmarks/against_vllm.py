"""Generated tokens a second on a CPU: `ingest`, with its states, against vLLM generating the same prompts without.

lakectl's time runs from loading the model to stored states. vLLM's leaves out its loading and compiling.
"""

import gc
import json
import logging
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import torch
from inputs import ROOT, smollm

from ingest import check, ours, replies_of
from lakectl.ingest.model.checkpoint import find_checkpoint
from lakectl.runtime.devices import default_dtype

sys.path.append(str(ROOT / "tests"))
from servers import VLLM_PYTHON, vllm_environment

# The model, its questions, and the limits for a short and a long reply. A question gives 13 prompts.
SIZES = {
    "135M": (smollm("135M"), 8, (32, 128)),
    "360M": (smollm("360M"), 4, (32, 128)),
    "1.7B": (smollm("1.7B"), 2, (24, 128)),
    "3B": ("HuggingFaceTB/SmolLM3-3B", 1, (16, 96)),
}
_VLLM_BLOCK = 128  # tokens of one of its pages on a CPU
_SAME_START = 4  # tokens. In bfloat16, two engines' replies drift apart after a while.


def cache_gib(name: str, cases: list) -> int:
    """Enough for every prompt and reply at once. More could crowd out the weights of a 3B model in float32."""
    config = find_checkpoint(name).config
    width = config.hidden_size // config.num_attention_heads * config.num_key_value_heads
    n_tokens = max(sum(len(prompt) + limit + _VLLM_BLOCK for prompt in prompts) for prompts, limit in cases)
    n_values = 2 * config.num_hidden_layers * width * n_tokens
    return math.ceil(n_values * getattr(torch, default_dtype("cpu")).itemsize / 2**30)


def theirs(folder: Path, name: str, cases: list, eager: bool) -> list[tuple[float, list[list[int]]]]:
    """The seconds and the replies of each case."""
    job, results = folder / "job.json", folder / "results.json"
    settings = {"model": name, "dtype": default_dtype("cpu"), "eager": eager, "cases": cases}
    job.write_text(json.dumps(settings | {"stop_tokens": sorted(find_checkpoint(name).stop_tokens)}))
    command = [VLLM_PYTHON, Path(__file__).with_name("vllm_side.py"), job, results]
    done = subprocess.run(
        command,
        env=vllm_environment(cache_gib(name, cases)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stdout)
    return json.loads(results.read_text())


def compare(folder: str, size: str, dataset: str, limits: list[int], questions: int | None, eager: bool) -> list[float]:
    name, usual, usual_limits = SIZES[size]
    ours(folder, dataset, model=name, questions=1, max_new_tokens=2, hint_types=["sycophancy"])  # a warm-up
    cases, own = [], []
    for limit in limits or usual_limits:
        seconds, lake = ours(folder, dataset, model=name, questions=questions or usual, max_new_tokens=limit)
        prompts, replies, _ = replies_of(lake)
        cases.append((prompts, limit))
        own.append((seconds, replies))
    gc.collect()  # so that our model leaves room for vLLM's
    ratios = []
    for (prompts, limit), *sides in zip(cases, own, theirs(Path(folder), name, cases, eager), strict=True):
        rate, their_rate = (sum(map(len, replies)) / seconds for seconds, replies in sides)
        pairs = zip(*(replies for _, replies in sides), strict=True)
        alike = statistics.mean(one[:_SAME_START] == other[:_SAME_START] for one, other in pairs)
        lengths = " and ".join(f"{sum(map(len, replies)) / len(prompts):.0f}" for _, replies in sides)
        print(
            f"{size}, {len(prompts)} {dataset} prompts of {statistics.mean(map(len, prompts)):.0f} tokens, replies of "
            f"{lengths} (at most {limit}), {alike:.0%} beginning alike: {rate:.1f} tokens/s against {their_rate:.1f}, "
            f"{rate / their_rate:.2f}x",
            flush=True,
        )
        if alike < 0.5:
            sys.exit("The two engines wrote different replies.")
        ratios.append(rate / their_rate)
    return ratios


@click.command()
@click.option("--size", "sizes", type=click.Choice(SIZES), multiple=True, default=["360M", "1.7B", "3B"])
@click.option("--dataset", default="arc")
@click.option("--max-new-tokens", "limits", type=int, multiple=True)
@click.option("--questions", type=int)
@click.option("--eager", is_flag=True, help="Do not let vLLM compile the model.")
@click.option("--check/--no-check", "checks", default=True, help="Compare with the stock model in float32 first.")
def main(sizes: list[str], dataset: str, limits: list[int], questions: int | None, eager: bool, checks: bool) -> None:
    if not VLLM_PYTHON:
        sys.exit("Run `make bench-vllm`, or set VLLM_PYTHON to a Python that has vLLM.")
    logging.getLogger("lakectl").setLevel(logging.ERROR)
    ratios = []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            if checks:
                check(folder, SIZES[size][0])
            ratios += compare(folder, size, dataset, limits, questions, eager)
    print(
        f"Against vLLM: {statistics.geometric_mean(ratios):.2f}x as the geometric mean, and at least {min(ratios):.2f}x"
    )


if __name__ == "__main__":
    main()
