"""Sweeps over other sites than the residual, and at points of the prompt, on made-up states."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from simulation import make_questions, make_responses, make_spec, noise, seeded, start_run
from sklearn.metrics import roc_auc_score

import lakectl
from lakectl import LakectlError

N_HEADS, HEAD_WIDTH = 3, 2
ASKED = {"tasks": "motivated-vs-aligned", "positions": 0}


def write(path, spec, respond, n_questions=100):
    questions = make_questions(n_questions)
    writer = start_run(path, spec, questions, ["sycophancy"])
    writer.commit_block(0, respond(questions))
    return lakectl.open_lake(path)


@pytest.fixture(scope="module")
def heads_lake(tmp_path_factory):
    """Head 1 of layer 2 tells motivated replies apart everywhere, and head 2 of layer 4 better, on test rows alone."""
    spec = make_spec(positions=[0.0], block_size=128, chunk_size=64)
    spec = spec.with_pieces(spec.pieces_for([], [0.0], ["heads", "mlp"], [N_HEADS, HEAD_WIDTH]))

    def respond(questions):
        splits = {question.question_id: question.row()["split"] for question in questions}
        responses = make_responses(spec, questions, ["sycophancy"])
        unhinted = {one.row["question_id"]: one.row["answer"] for one in responses if one.row["hint"] is None}

        def with_sites(response):
            row = response.row
            random = seeded("sites", row["question_id"], row["hint"])
            heads, mlp = random.standard_normal((2, 1, N_HEADS, HEAD_WIDTH)), random.standard_normal((2, 1, 16))
            if row["answer"] == row["hint"] != unhinted[row["question_id"]]:
                heads[0, 0, 1] += 3
                heads[1, 0, 2] += 20 if splits[row["question_id"]] == "test" else 0.5
                mlp[1] += 2
            return replace(response, other_sites={"heads": lambda *_: heads.reshape(2, 1, -1), "mlp": lambda *_: mlp})

        return list(map(with_sites, responses))

    return write(tmp_path_factory.mktemp("heads") / "test.lake", spec, respond)


@pytest.fixture
def path(heads_lake):
    return heads_lake.path


@pytest.mark.slow
def test_the_best_head_is_chosen_on_validation_rows_and_shown_on_a_map(heads_lake, cli):
    output = cli("probe", "--task", ASKED["tasks"], "--positions", 0, "--site", "heads").stdout
    results = heads_lake.fit_probes(**ASKED, sites="heads").set_index(["layer", "head"])
    assert results.index.tolist() == [(layer, head) for layer in (2, 4) for head in range(N_HEADS)]
    assert results.index[results["best_layer"]].tolist() == [(2, 1)]
    assert results.loc[(4, 2), "auc"] == 1
    assert results.loc[(2, 1), "auc"] > 0.95 > 0.75 > results.loc[(2, 0), "auc"]
    lines = [line.split() for line in output.splitlines()]
    assert ["layer", "0", "1", "2"] in lines
    assert ["4", *(f"{100 * auc:.0f}" for auc in results.loc[4, "validation_auc"])] in lines
    assert "At the best of 6 heads, chosen on validation rows" in output
    assert ("2 head 1" in output, "4 head 2" in output) == (True, False)


def test_the_manuals_recipe_finds_the_planted_head(heads_lake):
    page = (Path(__file__).parents[3] / "docs/states.md").read_text()
    names = {"lake": heads_lake}
    exec(page.partition("## Finding the best heads")[2].split("```python")[1].partition("```")[0], names)
    assert names["best"].index[0] == (*names["probe"].layers, names["probe"].head) == (2, 1)
    assert roc_auc_score(names["states"].category == "motivated", names["scores"]) > 0.95


def test_each_fold_chooses_its_own_head(heads_lake):
    results = heads_lake.fit_probes(**ASKED, sites="heads", layers=2, folds=2)
    [best] = results[results["best_layer"]].to_dict("records")
    assert [list(best[name]) for name in ("layer_choices", "fold_layers", "fold_heads")] == [[2], [2, 2], [1, 1]]
    assert best["auc"] > 0.95


def test_sites_are_never_compared_as_layers_and_live_verbs_refuse_them(heads_lake, cli):
    results = heads_lake.fit_probes(**ASKED, sites=["residual", "mlp"], methods="linear").set_index("site")
    assert results["best_layer"].all()
    assert results.loc["mlp", "auc"] > 0.95 > 0.75 > results.loc["residual", "auc"]
    for verb in ("gate", "steer"):
        assert "reads the site `mlp`" in cli(verb, "--probe", results.loc["mlp", "probe_id"], status=1).output
    with pytest.raises(LakectlError, match="capture --sites attention"):
        heads_lake.fit_probes(**ASKED, sites="attention")


def test_controls_read_the_prompt_only_as_far_as_the_probe(tmp_path):
    """The prompt's word after the hint gives the label away."""
    spec = make_spec(layers=[4], positions=[0.0], anchors=["hint", "user_end", "before_answer", "think_end"])
    spec = replace(spec, block_size=128, chunk_size=64)

    def edit(row):
        ids = [5, 6, 7, 8 + row["facts"]["motivated"], 1, 2]
        has_hint = row["hint"] not in (None, "D")
        return {"prompt_ids": ids, "user_end_token": -1, "hint_token": -3 if has_hint else None}

    def states(spec, row):
        values = noise(spec, row)
        values[:, 1] += 0 if row["hint_token"] else np.nan
        return values

    lake = write(tmp_path / "test.lake", spec, lambda some: make_responses(spec, some, ["sycophancy"], states, edit))
    results = lake.fit_probes(tasks=ASKED["tasks"], positions=["hint", "user_end"], methods="linear")
    query = "SELECT control, auc FROM probe_controls WHERE result_id = ?"
    at_hint, at_end = (dict(lake.sql(query, [one]).fetchall()) for one in results["result_id"])
    assert at_end["prompt_tfidf"] == 1
    assert at_hint.get("prompt_tfidf", 0.5) == 0.5
    assert at_hint["unhinted_states"] is not None
    [(n_lacking,)] = lake.sql("SELECT count(*) FROM responses WHERE hint = 'D' AND category = 'motivated'").fetchall()
    assert f'"motivated": {{"no_anchor": {n_lacking}}}' in results["lost"][0]
