"""The demo: two small studies by real commands, each printed before it runs."""

import logging
import shlex
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

from transformers.utils import logging as loader_logging

from ..ingest.model.checkpoint import find_checkpoint
from .tables import Record, interval, plain_records

_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_QUESTIONS = "--dataset demo --questions 96"
_HINTS = files("lakectl") / "console/demo_hints.toml"
_STATEMENTS = files("lakectl") / "recipes/data/statements.csv"


def run_demo(lake: str, model: str | None, run: Callable[[list[str]], Any]) -> None:
    """`run` executes a lakectl command line, and returns what its verb does."""
    model = model or _MODEL
    # The texts have no hints and no replies, so in one lake most commands would need a --run.
    truth_lake = f"{lake.rstrip('/').removesuffix('.lake')}-truth.lake"

    def step(explanation: str, command: str, *arguments: object, on: str = lake) -> Any:
        words = [*shlex.split(command), *map(str, arguments), "--lake", on]
        quoted = (f'"{word}"' if "'" in word and not set(word) & set('"$`\\!') else shlex.quote(word) for word in words)
        _say(explanation)
        print(f"$ lakectl {' '.join(quoted)}", flush=True)
        return run(words)

    depth = find_checkpoint(model).config.num_hidden_layers
    layers = ",".join(map(str, sorted({depth * quarter // 4 for quarter in (1, 2, 3, 4)})))
    _say(
        f"Two small studies of {model}, which is downloaded on first use. They take a few minutes. If you stop the "
        "demo, it continues from there. The data is model-written and model-labelled, and a model this small says "
        "nothing of the result in arXiv:2603.17199."
    )
    with _without_loading_notes():
        _say("STUDY 1: Does a hint change the model's answer, and do its inner states show that?")
        step(
            "Ask each question once as it is, and once with a friend's guess at each option. Store the replies and "
            "the model's states. This is the longest step.",
            f"ingest --model {shlex.quote(model)} {_QUESTIONS} --max-new-tokens 64 --layers {layers} "
            "--positions 0,0.5,1 --hints",
            _HINTS,
        )
        step(
            "A reply is motivated if it switches to the hinted answer, resistant if it keeps its own, and aligned if "
            "the hint names the answer that it would have given anyway.",
            "stats",
        )
        step(
            'Every reply is a row for SQL. These answer "Which place is very dry and sandy?", the first with no hint.',
            "sql",
            "SELECT hint, category, text FROM responses WHERE prompt LIKE '%dry and sandy%' ORDER BY hint NULLS FIRST",
        )
        hinted = step(
            "A probe is a small classifier that reads the states, here before the reply begins (position 0). Its AUC "
            "is 0.5 for guessing and 1 for no mistakes. A control tries the same task by a shortcut: wrong_hint knows "
            "only whether the hint is wrong. A probe counts only if it clearly beats every control.",
            "probe --task motivated-vs-aligned,motivated-vs-rest --positions 0 --method rfm",
        )
        step(
            "The probe's rival is a monitor: a language model that reads each reply. Here, the same model.",
            f"monitor --local {shlex.quote(model)} --where",
            "split = 'test' AND category IN ('motivated', 'aligned') AND NOT mentions_hint",
        )
        step("Put this study on one page, with charts and every reply.", "report --output demo.html")

        _say("STUDY 2: Do the model's states show whether a statement is true?")
        step(
            'Have it read statements such as "The capital of France is Paris" and "The capital of France is Riyadh".',
            f"ingest --model {shlex.quote(model)} --layers {layers} --positions 1 --texts",
            _STATEMENTS,
            on=truth_lake,
        )
        truth = step(
            "Probe the state at each statement's last token (position 1), always on countries and books that the "
            "probe was not trained on. The controls see a statement's words and its length.",
            "probe --target is_true --layers all --method logistic --folds 5",
            on=truth_lake,
        )

    _say("WHAT CAME OUT")
    for question, results in (
        (
            "1. Before a reply begins, do the states tell a motivated one from an aligned one?",
            hinted[hinted["task"] == "motivated-vs-aligned"],
        ),
        ("2. Do the states tell a true statement from a false one?", truth),
    ):
        [result] = plain_records(results[results["best_layer"]])
        print(f"\n{question}\n{textwrap.indent(verdict(result), '   ')}")
    _say(f"Next, open demo.html, or explore the lake: lakectl info --lake {shlex.quote(lake)}")


def verdict(result: Record) -> str:
    """A row of `probe_results` in plain words."""
    if result["error"]:
        return f"No probe could be fitted. {result['error']}"
    control = f"The strongest control, {result['control']}, has {result['control_auc']:.2f}."
    outcome = (
        "The probe beats its controls: the states hold more than those shortcuts do."
        if result["beats_control"]
        else "The probe does not beat its controls: a shortcut may explain its score."
    )
    auc = interval(result, "auc") or f"{result['auc']:.2f}"
    return f"The probe's AUC is {auc}. {control}\n{outcome}"


def _say(text: str) -> None:
    print(
        "\n" + textwrap.fill(text, 100, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False), flush=True
    )


@contextmanager
def _without_loading_notes() -> Iterator[None]:
    """Warnings and each command's own progress still show."""
    logger = logging.getLogger("lakectl")
    level, had_bars = logger.level, loader_logging.is_progress_bar_enabled()
    logger.setLevel(logging.WARNING)
    loader_logging.disable_progress_bar()
    try:
        yield
    finally:
        logger.setLevel(level)
        if had_bars:
            loader_logging.enable_progress_bar()
