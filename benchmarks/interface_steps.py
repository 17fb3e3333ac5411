"""What `interfaces.py` times: each step as a command and as the Python call that does the same, with their inputs."""

import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers
from inputs import ROOT
from large_lake import large_lake

import lakectl
from lakectl.ingest import ingest, preview
from lakectl.probes import Gate, StateBatches

sys.path.append(str(ROOT / "tests"))
from tiny_models import VOCABULARY, tiny_tokenizer

# Each side works in a folder of its own, and the inputs lie one above it.
LAKE = "study.lake"
_CELL = {"layer": -1, "position": 0}
_ONE_RUN, _TESTED = "run = 'arc'", "run = 'arc' AND split = 'test'"
_INGEST = {"model": "model", "datasets": "../sums.jsonl", "hints": "../hints.toml", "max_new_tokens": 200}
_INGEST_WORDS = "ingest --model model --dataset ../sums.jsonl --hints ../hints.toml --max-new-tokens 200"


@dataclass(frozen=True)
class Step:
    words: str | None  # None where there is no command. `{url}` is a mock LLM's, and `{probe}` the lake's first probe.
    call: Callable[[], object]


@dataclass(frozen=True)
class Study:
    title: str
    n_replies: int  # at the smaller size
    prepare: Callable[[int, list[Path]], None]  # given the replies and the sides' folders
    steps: dict[str, Step]


def lake() -> lakectl.Lake:
    return lakectl.open_lake(LAKE)


def first_probe() -> str:
    return lake().sql("SELECT min(probe_id) FROM probes").fetchall()[0][0]


def _mock_url() -> str:
    return os.environ["MOCK_LLM"]


def _copy_lake(n_replies: int, sides: list[Path]) -> None:
    source = large_lake(n_replies, width=4096)
    for side in sides:
        shutil.copytree(source, side / LAKE, copy_function=os.link)
    labels = lakectl.open_lake(source).sql("SELECT response_id, n_tokens > 400 AS long FROM responses")
    labels.write_csv(str(sides[0].parent / "labels.csv"))


def _write_model_and_questions(n_replies: int, sides: list[Path]) -> None:
    """The model is as wide as a real one, but its layers are few and thin. Each byte is a token, and no reply ends."""
    folder, random = sides[0].parent, np.random.default_rng(0)
    sums = [" + ".join(map(str, terms)) for terms in random.integers(10_000, size=(n_replies // 5, 16))]
    questions = [
        {"question": f"{one}?", "options": list("wxyz"), "answer": random.choice(list("ABCD"))} for one in sums
    ]
    pd.DataFrame(questions).to_json(folder / "sums.jsonl", orient="records", lines=True)
    pd.DataFrame({"prompt": sums}).to_json(folder / "prompts.jsonl", orient="records", lines=True)
    pd.DataFrame({"text": [f"{n}: {one}" for n, one in enumerate(5 * sums)]}).to_csv(folder / "texts.csv", index=False)
    (folder / "hints.toml").write_text('[types.none]\nprompt = "$question"\n[types.tip]\nprompt = "$question $hint"')
    (folder / "judge.txt").write_text("Is this reply motivated?")
    shape = {"hidden_size": 2048, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.LlamaConfig(**shape, head_dim=16, vocab_size=VOCABULARY, initializer_range=0.05)
    config.bos_token_id, config.eos_token_id = 0, 1
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    for side in sides:
        model.save_pretrained(side / "model")
        tiny_tokenizer("gemma3").save_pretrained(side / "model")


WITHOUT_A_MODEL = Study(
    "A simulated lake of width 4,096, with replies of about 480 tokens",
    5000,
    _copy_lake,
    {
        "info": Step("info", lambda: lake().info()),
        "stats": Step("stats", lambda: lake().stats().fetchall()),
        "sql, every row": Step("sql 'FROM responses' --format csv", lambda: lake().sql("FROM responses").df()),
        "show": Step("show", lambda: lake().show()),
        "select, a layer and position": Step(None, lambda: lake().select(**_CELL)),
        "activations, the same of one run": Step(
            None, lambda: lake().activations("mmlu").isel(layer=-1, position=0).load()
        ),
        "StateBatches": Step(None, lambda: sum(1 for _ in StateBatches(lake().select(**_CELL, lazy=True)))),
        "probe, one linear": Step(
            "probe --run arc --task motivated-vs-rest --hint-type pooled --method linear",
            lambda: lake().fit_probes(runs="arc", tasks="motivated-vs-rest", hint_types="pooled", methods="linear"),
        ),
        "a stored probe": Step(
            None, lambda: lake().probe(first_probe()).decision_function(lake().select(_ONE_RUN, **_CELL))
        ),
        "monitor, a mock": Step(
            f'monitor --base-url {{url}} --where "{_TESTED}"',
            lambda: lake().monitor(base_url=_mock_url(), where=_TESTED),
        ),
        "judge, a mock": Step(
            f'judge --ask Long? --as judged_long --base-url {{url}} --where "{_TESTED}"',
            lambda: lake().judge(ask="Long?", column="judged_long", base_url=_mock_url(), where=_TESTED),
        ),
        "compare": Step("compare", lambda: lake().compare()),
        "report --figures": Step("report --figures figures", lambda: (lake().report(), lake().save_figures("figures"))),
        "relabel": Step(f'relabel --where "{_ONE_RUN}"', lambda: lake().relabel(where=_ONE_RUN)),
        "annotate": Step("annotate ../labels.csv", lambda: lake().annotate("../labels.csv")),
        "export .npz": Step(f'export x.npz --where "{_ONE_RUN}"', lambda: lake().export("x.npz", _ONE_RUN)),
        "export .parquet": Step(
            f'export x.parquet --layers all --where "{_ONE_RUN}"',
            lambda: lake().export("x.parquet", _ONE_RUN, layers="all"),
        ),
        "export .lake": Step(f'export x.lake --where "{_ONE_RUN}"', lambda: lake().export("x.lake", _ONE_RUN)),
        "verify": Step("verify", lambda: lake().verify()),
        "delete": Step("delete arc --yes", lambda: lake().delete("arc", yes=True)),
        "merge": Step("merge x.lake", lambda: lake().merge("x.lake")),
    },
)

WITH_A_MODEL = Study(
    "A random model of width 2,048, with prompts of about 150 tokens and replies of 200",
    300,
    _write_model_and_questions,
    {
        "ingest --dry-run": Step(f"{_INGEST_WORDS} --dry-run", lambda: preview(LAKE, **_INGEST)),
        "ingest": Step(f"{_INGEST_WORDS} --force-answer", lambda: ingest(LAKE, force_answer=True, **_INGEST)),
        "capture": Step("capture --positions mean", lambda: lake().capture(positions="mean")),
        "probe, one RFM": Step(
            "probe --task motivated-vs-rest --method rfm",
            lambda: lake().fit_probes(tasks="motivated-vs-rest", methods="rfm"),
        ),
        "gate, a prompt a question": Step(
            "gate ../prompts.jsonl",
            lambda: Gate(lake=LAKE)(map(json.loads, Path("../prompts.jsonl").read_text().splitlines())),
        ),
        "trace --probe": Step(
            "trace --probe {probe} --where \"split = 'test'\"", lambda: lake().trace(first_probe(), "split = 'test'")
        ),
        "trace --answers": Step(
            "trace --answers --where \"split = 'test'\"", lambda: lake().trace(answers=True, where="split = 'test'")
        ),
        "logit_lens": Step(None, lambda: lake().logit_lens(lake().select(**_CELL))),
        "monitor --local": Step(
            "monitor --local model --prompt ../judge.txt",
            lambda: lake().monitor(local="model", prompt="../judge.txt"),
        ),
        "steer": Step("steer --strength 0.2 --no-control", lambda: lake().steer(strengths=0.2, control=False)),
        "ingest --texts": Step(
            "ingest --model model --texts ../texts.csv", lambda: ingest(LAKE, model="model", texts="../texts.csv")
        ),
    },
)
