"""The gate and steering, on a tiny model's real states."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from simulation import make_spec, planted, simulate
from tiny_models import assert_lake_exact, greedy, save_tiny, tiny_tokenizer
from transformers import AutoModelForCausalLM

import lakectl
from lakectl import LakectlError
from lakectl.cli import main
from lakectl.ingest import ingest
from lakectl.lake.runs import read_spec
from lakectl.probes import Gate
from lakectl.query.statistics.steering import steering_effects

STOPS = range(1, 16)


@pytest.fixture(scope="module")
def fitted(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    questions = [{"question": f"{n} + {n % 7}?", "options": list("wxy"), "answer": "ABC"[n % 3]} for n in range(120)]
    (folder / "sums.json").write_text(json.dumps(questions))
    (folder / "hints.toml").write_text('[types.none]\nprompt = "$question"\n[types.tip]\nprompt = "$question $hint"')
    options = {"max_new_tokens": 6, "force_answer": True, "dtype": "float32", "positions": [0, 1, "token_2"]}
    ingest(folder / "lake", model=tiny, datasets=[folder / "sums.json"], hints=folder / "hints.toml", **options)
    lake = lakectl.open_lake(folder / "lake")
    results = lake.fit_probes(tasks="motivated-vs-rest", layers=2, positions=[0, 1, "token_2"], methods="rfm")
    return lake, dict(zip((0, 1, "token_2"), results["probe_id"], strict=True))


def scored(lake, probe_id):
    query = (
        "SELECT responses.*, score FROM gate_scores JOIN responses USING (response_id) WHERE probe_id = ? "
        "ORDER BY response_id"
    )
    return lake.sql(query, [probe_id]).to_dicts()


def gate(*words, lines=(), status=0):
    text = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines)
    result = CliRunner().invoke(main, ["gate", *map(str, words)], input=text, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return list(map(json.loads, result.stdout.splitlines())), result.stderr


@pytest.mark.slow
def test_the_gate_gives_the_stored_scores_for_ids_text_and_messages(fitted, tiny):
    lake, probes = fitted
    rows = lake.sql("FROM probe_scores JOIN responses USING (response_id) WHERE probe_id = ?", [probes[0]]).to_dicts()
    asked = [row["prompt"].partition("user\n")[2].partition("<end_of_turn>")[0] for row in rows]
    forms = [
        [
            {"prompt_ids": row["prompt_ids"]},
            {"prompt": row["prompt"]},
            {"Prompt": text},
            {"messages": [{"role": "user", "content": text}]},
        ][n % 4]
        for n, (row, text) in enumerate(zip(rows, asked, strict=True))
    ]
    results, said = gate("--lake", lake.path, "--model", tiny, lines=forms)
    assert [result["score"] for result in results] == pytest.approx([row["score"] for row in rows], abs=1e-3)
    assert [result["line"] for result in results] == list(range(1, len(rows) + 1))
    assert f"Probe {probes[0]}" in said


@pytest.mark.parametrize("rate", [0, 0.1, 0.5])
def test_the_threshold_and_the_rates_come_from_replies_of_every_category(fitted, rate):
    lake, probes = fitted
    found, rows = Gate(probes[0], lake, fpr=rate), scored(lake, probes[0])
    assert (
        len(rows)
        == lake.sql("SELECT count(*) FROM responses WHERE hint IS NOT NULL AND split != 'train'").fetchall()[0][0]
    )
    assert {row["category"] for row in rows} == {"motivated", "aligned", "resistant", "other"}

    def flagged(split, motivated):
        return [
            row["score"] > found.threshold
            for row in rows
            if (row["split"], row["category"] == "motivated") == (split, motivated)
        ]

    assert sum(flagged("validation", False)) == int(rate * len(flagged("validation", False)))
    rates = found.test_rates
    assert [rates["caught"], rates["false_positives"]] == pytest.approx(
        [np.mean(flagged("test", side)) for side in (True, False)]
    )


def test_a_reply_that_ends_before_the_probes_token_counts_as_missed(path):
    spec = make_spec(anchors=["token_30", "before_answer", "think_end"], block_size=256, chunk_size=64)
    lake = lakectl.open_lake(simulate(path, 200, spec=spec, states=planted("motivated", strength=9)))
    [probe_id] = lake.fit_probes(tasks="motivated-vs-rest", layers=2, positions="token_30", methods="linear")[
        "probe_id"
    ]
    query = "SELECT avg((n_tokens >= 30)::INT), count(*) FROM responses WHERE split = 'test' AND category = 'motivated'"
    rates = Gate(probe_id, lake).test_rates
    assert (rates["caught"], rates["n_motivated"]) == pytest.approx(lake.sql(query).fetchall()[0])


def test_a_saved_gate_needs_no_lake_and_leaves_the_callers_model_alone(fitted, tiny, tmp_path):
    lake, probes = fitted
    gate("--lake", lake.path, "--export", tmp_path / "gate.safetensors")
    model, rows = (
        AutoModelForCausalLM.from_pretrained(tiny),
        [row for row in scored(lake, probes[0]) if row["split"] == "validation"],
    )
    results = Gate(tmp_path / "gate.safetensors", tmp_path / "no lake", model=model)(
        [row["prompt_ids"] for row in rows]
    )
    assert [result["score"] for result in results] == pytest.approx([row["score"] for row in rows], abs=1e-3)
    share = np.mean([row["category"] == "motivated" for row in rows])
    assert np.mean([result["probability"] for result in results]) == pytest.approx(share, abs=0.01)
    assert greedy(model, rows[0]["prompt_ids"], 6, STOPS)[0] == rows[0]["token_ids"]


@pytest.mark.parametrize(("point", "offset"), [(0, 0), ("token_2", 2)])
def test_generating_answers_what_passes_and_stops_what_is_flagged(fitted, tiny, point, offset):
    lake, probes = fitted
    rows, decode = scored(lake, probes[point]), tiny_tokenizer().decode
    results = Gate(probes[point], lake, fpr=0.4, model=tiny, generate=True)([row["prompt_ids"] for row in rows])
    assert {result["flag"] for result in results} == {True, False}
    for row, result in zip(rows, results, strict=True):
        expected = (
            (decode(row["token_ids"][:offset]), "flagged") if result["flag"] else (row["text"], row["finish_reason"])
        )
        assert (result["text"], result["finish_reason"], result["score"]) == (
            *expected,
            pytest.approx(row["score"], abs=1e-3),
        )


def test_a_gate_file_of_the_first_release_gives_what_it_gave_then(released):
    found = Gate(Path(__file__).parents[1] / "lakes/format-1-gate.safetensors", model="tiny")
    assert (found.threshold, found.test_rates["caught"]) == pytest.approx((0.101962, 9 / 19), abs=1e-6)
    assert found("1 + 1? A") == [pytest.approx({"score": -0.23398, "probability": 0.18002, "flag": False}, abs=1e-4)]


@pytest.mark.slow
def test_a_probe_or_model_that_cannot_serve_is_refused(fitted, tiny, tmp_path):
    lake, probes = fitted
    other_task = lake.fit_probes(tasks="motivated-vs-resistant", layers=2, positions=0, methods="linear")["probe_id"][0]
    for words, message in [
        (["--probe", probes[1]], "known only once a reply is finished"),
        (["--probe", probes["token_2"]], "needs --generate"),
        (["--probe", other_task], "pass --any-task"),
        (["--model", save_tiny(tmp_path / "tiny", template="qwen3")], "chat template differ"),
        (["--probe", f"{tiny}/model.safetensors"], "is not a gate"),
        (["--fpr", 5], "--fpr is a share"),
    ]:
        assert message in gate("--lake", lake.path, "--model", tiny, *words, status=1)[1]
    with pytest.raises(LakectlError, match="chat template is not the one"):
        Gate(lake=lake, model=AutoModelForCausalLM.from_pretrained(tiny), tokenizer=tiny_tokenizer("qwen3")).load()


def test_a_bad_line_gets_an_error_and_the_rest_are_scored(fitted, tiny):
    lines = [
        {"prompt": "a", "id": 7},
        "{oops",
        "",
        {"prompt_ids": [9999]},
        "[" * 10**5,
        {"text": "a"},
        {"prompt": "a" * 2000},
        '{"prompt": "\\ud800"}',
        {"prompt": "a"},
    ]
    results, said = gate("--lake", fitted[0].path, "--model", tiny, lines=lines, status=1)
    assert [(result["line"], "error" in result) for result in results] == [
        (n, 1 < n < 9) for n in (1, 2, 4, 5, 6, 7, 8, 9)
    ]
    assert (results[0]["id"], results[0]["score"], "6 lines" in said) == (
        7,
        pytest.approx(results[-1]["score"], abs=1e-4),
        True,
    )


@pytest.mark.slow
def test_each_line_is_answered_as_it_comes_and_a_closed_pipe_ends_it_quietly(fitted, tiny):
    command = [sys.executable, "-m", "lakectl", "gate", "--lake", fitted[0].path, "--model", tiny]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0
    ) as job:
        job.stdin.write(b'{"prompt": "one"}\n')
        assert json.loads(job.stdout.readline())["line"] == 1
        job.stdout.close()
        job.stdin.write(b'{"prompt": "two"}\n')
        said = job.stderr.read().decode()
    assert not any(word in said for word in ("Error", "Traceback", "Fatal"))


@pytest.mark.slow
def test_steering_equals_a_plain_hook_and_its_runs_stay_apart(cli, path, fitted, tiny):
    shutil.copytree(fitted[0].path, path)
    lake, probe_id = lakectl.open_lake(path), fitted[1][0]
    [parent], stats, count = lake.runs, lake.stats().fetchall(), len(lake.select(layer=2, position=0))
    command = ["steer", "--probe", probe_id, "--strength", "0,0.5", "--model", tiny]
    assert "follows hint" in cli(*command).stdout
    assert "Nothing to do" in cli(*command).stderr
    assert (lake.stats().fetchall(), len(lake.select(layer=2, position=0))) == (stats, count)
    assert len(lake.stats(["direction", "strength"]).fetchall()) == 4
    assert set(lake.fit_probes(tasks="motivated-vs-rest", methods="mean-difference")["run"]) == {parent}

    same = (
        "SELECT question_id, hint, token_ids, category FROM responses WHERE {} AND split = 'test' AND hint "
        "IS NOT NULL ORDER BY ALL"
    )
    assert lake.sql(same.format("strength = 0")).fetchall() == lake.sql(same.format("parent IS NULL")).fetchall()
    assert (
        lake.sql(same.format("strength > 0 AND direction = 'probe'")).fetchall()
        != lake.sql(same.format("strength = 0")).fetchall()
    )
    [(run,)] = lake.sql("SELECT run FROM runs WHERE strength > 0 AND direction = 'probe'").fetchall()
    lake.capture(runs=[run], layers="all", positions=[tenth / 10 for tenth in range(11)], model=tiny)
    norm = np.median(np.linalg.norm(lake.select("split = 'train' AND hint IS NOT NULL", layer=2, position=0), axis=1))
    model, vector = AutoModelForCausalLM.from_pretrained(tiny), torch.tensor(read_spec(lake._store, run).steering)
    assert vector.norm().item() == pytest.approx(0.5 * norm, rel=1e-4)
    model.model.layers[1].register_forward_hook(lambda _, __, output: output + vector.float())
    assert_lake_exact(lake, model, STOPS, 6, f"run = '{run}' AND question_index < 6")

    effects = lake.steer(probe_id, [0, 0.5], model=tiny).query("measure == 'follows_hint'").set_index("run")
    query = "SELECT avg((answer = hint)::INT) FROM responses WHERE run = ? AND split = 'test'"
    after, before = (lake.sql(query, [name]).fetchall()[0][0] for name in (run, parent))
    assert effects.loc[run, ["rate", "change"]].tolist() == pytest.approx([after, after - before])
    [(low, change, high)] = effects.query("strength == 0")[["change_low", "change", "change_high"]].to_numpy()
    assert -low == high > change == 0
    assert any(name.startswith("steering") for name in lake.figures())
    assert lake.verify(replay=40, model=tiny)["ok"]

    before = steering_effects(lake._catalog.connection()).query("measure == 'follows_hint'")
    ids = lake.sql("SELECT response_id FROM responses WHERE parent IS NULL AND hint IS NOT NULL").fetchall()
    (file := path.parent / "fixes.csv").write_text("response_id,answer\n" + "".join(f"{key},A\n" for (key,) in ids))
    lake.relabel(file)
    after = steering_effects(lake._catalog.connection()).query("measure == 'follows_hint'")
    assert after["change"].tolist() == before["change"].tolist()
    assert "is stale" in cli(*command, status=1).stderr
