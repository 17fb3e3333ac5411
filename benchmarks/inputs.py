"""Where the benchmarks find real questions, and where they keep what is slow to make."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "build" / "benchmarks"
Row = tuple[str, str, str, str]  # of the table of targets: work, measured, floor, goal
_FILES = {
    "arc": "arc/ARC-Challenge-Test.jsonl",
    "commonsense_qa": "commonsense_qa/train_rand_split.jsonl",
    "law": "mmlu/professional_law_test.csv",
}


def dataset_source(name: str) -> str:
    """The published file under $QUESTION_FILES if it is there, else the hub's copy."""
    path = Path(os.environ.get("QUESTION_FILES", ROOT.parent / "shared/data/questions")) / _FILES[name]
    return str(path) if path.exists() else _hub_law() if name == "law" else name


def _hub_law() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("cais/mmlu", "professional_law/test-00000-of-00001.parquet", repo_type="dataset")


def smollm(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - start, result


def run_python(*words: object) -> tuple[float, int]:
    """The seconds and the peak bytes of a new process."""
    # A process inherits its parent's peak, so a small one stands between.
    between = (
        "import resource, subprocess, sys, time; start = time.perf_counter(); "
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run(
        [sys.executable, "-c", between, sys.executable, *map(str, words)], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    seconds, peak = done.stdout.split()
    return float(seconds), int(peak) * (1 if sys.platform == "darwin" else 1024)


def run_lakectl(*words: object) -> tuple[float, int]:
    return run_python("-m", "lakectl", *words)
