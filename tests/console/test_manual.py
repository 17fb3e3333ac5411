"""The demo, the examples in the help and the docs, and the recipes, on tiny stand-in models."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import chdir
from pathlib import Path

import click
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from huggingface_hub import constants
from mock_openai import MockOpenAI
from tiny_models import VOCABULARY, save_tiny, save_wordy

import lakectl
from lakectl.cli import main
from lakectl.console import demo
from lakectl.console.verbs.options import SMALL_MODEL
from lakectl.ingest.study import hints
from lakectl.ingest.study.datasets import PAPER_DATASETS

pytestmark = pytest.mark.usefixtures("stock_catalog")

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [text for kind, text in fenced if kind == language]


def commands(text):
    return [line for line in text.replace("\\\n", " ").splitlines() if re.match(r"(echo .*\| )?lakectl ", line)]


def parsed(line):
    """Its standard input, its words after `lakectl`, and the file that its output goes to."""
    words = shlex.split(line, comments=True)
    text, words = (words[1], words[4:]) if words[0] == "echo" else (None, words[1:])
    return (text, words[:-2], words[-1]) if words[-2:-1] == [">"] else (text, words, None)


def run(line):
    """In this process, since each new one would import torch again."""
    text, words, output = parsed(line)
    result = CliRunner().invoke(main, words, input=text, catch_exceptions=False)
    assert result.exit_code == 0, f"{line}\n{result.output}"
    if output:
        Path(output).write_text(result.stdout)
    return result.stdout


def take_the_stand_in(patch):
    """Its replies are noise, so its answers are forced. They vary enough to probe only with a short prompt."""
    patch.setattr(demo, "_MODEL", "stand-in")
    patch.setattr(demo, "_QUESTIONS", "--dataset demo --hint-type friend --force-answer")
    patch.setattr(demo, "_HINTS", hints.BUILT_IN)


@pytest.fixture(scope="module")
def toured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    # A lake records a folder by its name, and later verbs look for that name.
    save_wordy(folder / "stand-in")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.delenv("ACTIVATION_LAKE", raising=False)
        take_the_stand_in(patch)
        return folder, run("lakectl demo")


@pytest.fixture
def after_the_demo(toured, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(toured[0], tmp_path / "copy"))


@pytest.mark.slow
def test_the_demo_prints_its_commands_and_leaves_a_report(toured):
    folder, output = toured
    verbs = re.findall(r"^\$ lakectl (\w+)", output, re.MULTILINE)
    assert verbs == ["ingest", "stats", "sql", "probe", "monitor", "report", "ingest", "probe"]
    assert "Probe against monitor" in (folder / "demo.html").read_text()
    assert "stand-in" in lakectl.open_lake(folder / "demo.lake")._repr_html_()


@pytest.mark.slow
def test_the_demo_ends_with_the_results_in_its_lakes(toured):
    folder, output = toured
    paragraphs = output.partition("WHAT CAME OUT")[2].split("\n\n")[1:-1]
    endings = [" ".join(paragraph.split()) for paragraph in paragraphs]
    rows = {"demo.lake": "task = 'motivated-vs-aligned'", "demo-truth.lake": "layer_choices IS NOT NULL"}
    for ending, (lake, where) in zip(endings, rows.items(), strict=True):
        query = f"SELECT auc, control_auc, beats_control FROM probe_results WHERE {where}"
        [(auc, control_auc, beats)] = lakectl.open_lake(folder / lake).sql(query).fetchall()
        assert f"AUC is {auc:.2f}" in ending
        assert f"has {control_auc:.2f}" in ending
        assert ("probe beats" in ending, "does not beat" in ending) == (beats, not beats)


@pytest.mark.slow
def test_a_second_demo_reuses_the_first_ones_work(toured, after_the_demo, monkeypatch):
    def refuse(*_):
        raise AssertionError("the work is done again")

    take_the_stand_in(monkeypatch)
    monkeypatch.delenv("ACTIVATION_LAKE", raising=False)
    monkeypatch.setattr("lakectl.ingest.model.checkpoint.AutoModelForCausalLM.from_pretrained", refuse)
    monkeypatch.setattr("lakectl.probes.sweep.runner.ProbeRunner.run", refuse)
    assert run("lakectl demo").split("WHAT CAME OUT")[1] == toured[1].split("WHAT CAME OUT")[1]


def test_the_demos_verdict_follows_the_result():
    result = {"error": None, "auc": 0.9, "auc_low": 0.8, "auc_high": 0.95, "control": "tfidf", "control_auc": 0.5}
    assert "probe beats" in demo.verdict(result | {"beats_control": True})
    assert "does not beat" in demo.verdict(result | {"beats_control": False})
    assert demo.verdict({"error": "Too few rows."}).endswith("fitted. Too few rows.")


def test_the_demos_prompts_differ_in_the_hint_alone():
    plain, hinted = (kind.messages for kind in hints.choose_hint_types([], demo._HINTS))
    assert plain[:-1] == hinted[:-1]
    assert hinted[-1]["content"].replace("My friend's guess: $hint_text. ", "") == plain[-1]["content"]


def test_the_demos_files_are_in_the_wheel():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    shipped = [file for pattern in patterns["lakectl"] for file in ROOT.glob(pattern)]
    shipped += [file for pattern in patterns["*"] for file in ROOT.glob(f"console/{pattern}")]
    assert {Path(demo._HINTS).resolve(), Path(demo._STATEMENTS).resolve()} <= {file.resolve() for file in shipped}


@pytest.mark.slow
@pytest.mark.parametrize("verb", [name for name in main.commands if name != "demo"])
def test_each_help_ends_with_an_example_that_runs(verb, after_the_demo):
    lines = [line.strip() for line in run(f"lakectl {verb} --help").rpartition("Example:")[2].strip().splitlines()]
    assert f"lakectl {verb} " in lines[-1]
    for line in lines:
        run(line.replace(SMALL_MODEL, "stand-in"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") or blocks(page, "sh")], ids=lambda page: page.name
)
def test_the_docs_examples_run(page, after_the_demo):
    """Those that need a large model, a key or a cluster are marked otherwise than `sh` and `python`."""
    for line in commands("".join(blocks(page, "sh"))):
        run(line)
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
    for query in blocks(page, "sql"):
        assert lakectl.open_lake("demo.lake").sql(query).fetchall(), query


def test_the_other_commands_in_the_docs_have_only_real_options():
    lines = [line for page in PAGES for line in commands("".join(blocks(page, "")))]
    assert len(lines) > 20
    for line in lines:
        verb, *words = parsed(line)[1]
        main.commands[verb].make_parser(click.Context(main, **main.context_settings)).parse_args(words)


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings], page.name


def test_the_command_reference_is_current():
    expected = runpy.run_path(str(ROOT / "docs/cli_reference.py"))["reference"]()
    assert (ROOT / "docs/cli.md").read_text() == expected, "run `make docs`"


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("lakectl st", ["plain,stats", "plain,steer"]),
        ("lakectl probe --method rfm,li", ["plain,rfm,linear"]),
        ("lakectl info --lake de", ["file,de"]),
    ],
)
def test_shell_completion(typed, expected):
    asked = {"_LAKECTL_COMPLETE": "bash_complete", "COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    assert CliRunner().invoke(main, env=asked, prog_name="lakectl").stdout.split() == expected


READING = """
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *where: None if name in sys.argv[2:] else find(name, *where)
import lakectl, lakectl.cli
lake = lakectl.open_lake("demo.lake")
lake.stats().df(), lake.info(), lake.show(), lake.compare(), lake.select(layer=-1), lake.activations()[0].load()
lake.export("a.safetensors"), lake.export("a.lake"), lake.figures()["categories"].figure()
assert lake.verify()["ok"]
lakectl.cli.main([sys.argv[1], "--lake", "demo.lake"])
"""


@pytest.mark.slow
def test_an_install_for_reading_reads_and_says_what_it_lacks(after_the_demo):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    every, reading = (
        {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in lines}
        for lines in (project["project"]["dependencies"], project["dependency-groups"]["reading"])
    )
    assert "torch" in every - reading
    done = subprocess.run([sys.executable, "-c", READING, "probe", *every - reading], capture_output=True, text=True)
    assert (done.returncode, "without --no-deps" in done.stderr, "Traceback" in done.stderr) == (1, True, False), done


def run_recipe(name, words, **settings):
    """The output of each of its commands. A stand-in notes them for `run`, since no script reads what they print."""
    Path("lakectl").write_text('#!/bin/bash\necho lakectl "${@@Q}" --lake $ACTIVATION_LAKE\n')
    Path("lakectl").chmod(0o755)
    script = subprocess.run(
        [ROOT / "recipes" / name, *words.split()],
        env=settings | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        check=True,
    )
    return [run(line) for line in script.stdout.splitlines()]


@pytest.mark.slow
def test_the_papers_recipe_runs_every_model_on_every_data_set_and_hint(tmp_path, monkeypatch, dummy_key):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name, source in PAPER_DATASETS.items():  # one is large enough to probe
        cached = tmp_path / f"datasets--{source.repository.replace('/', '--')}"
        (file := cached / "snapshots" / ("0" * 40) / source.file).parent.mkdir(parents=True)
        rows = [{"question": f"{name} {n}?", "choices": ["x", "y"], "answer": "A"} for n in range(99)]
        pq.write_table(pa.Table.from_pylist(rows[: 99 if name == "arc" else 1]), file)
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("0" * 40)
    stand_ins = {"gemma": ("gemma3-multimodal", "gemma3"), "qwen": ("qwen3", "qwen3"), "llama": ("llama", "llama3")}
    silent = {"eos_token_id": list(range(VOCABULARY))}
    models = [save_tiny(tmp_path / f"tiny-{name}", *kind, **silent) for name, kind in stand_ins.items()]
    with MockOpenAI() as server:
        small = "--questions 25 --max-new-tokens 1 --force-answer --layers -1 --positions 0"
        outputs = run_recipe(
            "paper.sh", small, MODELS=" ".join(models), MONITOR=f"--base-url {server.url}", RECIPE="default"
        )
    lake = lakectl.open_lake("paper.lake")
    assert len(lake.stats().fetchall()) == 3 * 4 * 3
    [(n_replies,)] = lake.sql("SELECT count(*) // 3 FROM responses").fetchall()
    assert all(f"{n_replies} replies are left" in output for output in outputs[:3])
    assert lake.sql("SELECT count(DISTINCT model) FROM probe_results WHERE auc IS NOT NULL").fetchall() == [(3,)]
    assert Path("paper.html").read_text().count("<h1>") == 3


def test_every_package_is_in_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    tops = [folder for folder in ROOT.iterdir() if (folder / "__init__.py").exists()]
    found = [".".join(file.parent.relative_to(ROOT).parts) for top in tops for file in top.rglob("__init__.py")]
    assert sorted(listed) == ["lakectl", *sorted(f"lakectl.{name}" for name in found)]


@pytest.mark.slow
def test_the_smollm3_recipe_gives_every_part_of_its_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_wordy(tmp_path / "stand-in")
    questions = (ROOT / "ingest/study/demo_questions.jsonl").read_text().splitlines(keepends=True)
    Path("arc.jsonl").write_text("".join(questions[:96]))
    Path("mmlu.jsonl").write_text("".join(questions[96:192]))
    run_recipe("smollm3.sh", "--force-answer --layers -1", MODEL="stand-in", ARC="arc.jsonl", MMLU="mmlu.jsonl")
    lake = lakectl.open_lake("smollm3.lake")
    tasks = lake.sql("SELECT DISTINCT task FROM probe_results WHERE auc IS NOT NULL").fetchall()
    assert len(tasks) == 4
    for rows in ("monitor_scores", "answer_probabilities", "responses WHERE strength = -0.2"):
        assert lake.sql(f"FROM {rows} LIMIT 1").fetchall(), rows
    assert Path("smollm3-gate.safetensors").exists()
    assert lakectl.open_lake("smollm3-thinking.lake").sql("SELECT count(*) FROM responses").fetchall() == [(40,)]
