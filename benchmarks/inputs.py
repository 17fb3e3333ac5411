"""Where the benchmarks find real questions, and where they keep what is slow to make."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / "build" / "benchmarks"
_FILES = {"arc": "arc/ARC-Challenge-Test.jsonl", "commonsense_qa": "commonsense_qa/train_rand_split.jsonl"}


def dataset_source(name: str) -> str:
    """The published file under $QUESTION_FILES if it is there, else the hub's copy."""
    path = Path(os.environ.get("QUESTION_FILES", ROOT.parent / "shared/data/questions")) / _FILES[name]
    return str(path) if path.exists() else name


def smollm(size: str) -> str:
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"
