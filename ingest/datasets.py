"""Where a `--dataset` comes from: the hub, the package, a file or a folder."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download

from ..errors import LakectlError
from .hub import hub_errors
from .question_files import SUFFIXES, read_questions
from .questions import Question, sampling_order

logger = logging.getLogger(__name__)


class _HubSource(NamedTuple):
    repository: str
    file: str
    n_questions: int


PAPER_DATASETS = {
    "mmlu": _HubSource("cais/mmlu", "all/test-00000-of-00001.parquet", 4000),
    "aqua": _HubSource("deepmind/aqua_rat", "raw/train-00000-of-00001.parquet", 4000),
    "arc": _HubSource("allenai/ai2_arc", "ARC-Challenge/test-00000-of-00001.parquet", 1000),
    "commonsense_qa": _HubSource("tau/commonsense_qa", "data/train-00000-of-00001.parquet", 4000),
}


@dataclass(frozen=True)
class Dataset:
    name: str
    pool: dict[str, Question]  # every distinct question, by id
    chosen: list[Question]


def load_dataset(source: str, n_questions: int | None) -> Dataset:
    """Without `n_questions`: the paper's number for its data sets, and every question of any other."""
    name, path = source.lower(), Path(source).expanduser()
    if hub := PAPER_DATASETS.get(name):
        with hub_errors(hub.repository, f"datasets/{hub.repository}", "give --dataset the path of its files"):
            files = [Path(hf_hub_download(hub.repository, hub.file, repo_type="dataset"))]
        n_questions = n_questions or hub.n_questions
    elif name == "demo":
        files = [Path(__file__).with_name("demo_questions.jsonl")]
    elif path.is_dir():
        name = path.resolve().name
        files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in SUFFIXES)
    elif path.exists():
        name, files = path.stem, [path]
    else:
        raise LakectlError(
            f"There is no data set or file {source!r}. Give --dataset a path, or one of: "
            f"{', '.join(PAPER_DATASETS)}, demo."
        )
    rows = [question for file in files for question in read_questions(file)]
    if not rows:
        raise LakectlError(f"{source} holds no questions. Give --dataset {', '.join(SUFFIXES)} files that do.")
    ordered = sampling_order(rows)
    if len(ordered) < len(rows):
        logger.info("%s: left out %d repeated questions of %d.", name, len(rows) - len(ordered), len(rows))
    if n_questions and n_questions > len(ordered):
        logger.warning("%s has %d questions, not the %d asked for. Taking all.", name, len(ordered), n_questions)
    return Dataset(name, {question.question_id: question for question in ordered}, ordered[:n_questions])
