import json

import pytest
from simulation import noise, planted
from sweeps import OPTIONS, TASK, add_column, big, regrouped, split_of

import lakectl


@pytest.mark.slow
def test_transfer(path, cli):
    def states(spec, row):
        """One direction serves both data sets, but not both hint types, nor the last position."""
        values = noise(spec, row)
        values[:, :2, int(row["hint_type"] == "two")] += 4 * row["facts"]["motivated"]
        return values

    # The second data set repeats questions of the first.
    for run, n_questions in (("sim", 256), ("kin", 200)):
        big(path, n_questions, run, {"dataset": run}, hint_types=["one", "two"], states=states)
    big(path, 128, "stranger", {"setup": "other", "model": "other", "n_features": 8}, hint_types=["one"])
    lake = lakectl.open_lake(path)
    axes = ["hint_type", "dataset", "position"]
    results = lake.fit_probes(**TASK, runs="sim", hint_types="one", transfer=axes, test_where="subject = 'subject 1'")
    assert set(results.test_run) == {"sim", "kin"}
    assert (len(results), results.probe_id.nunique(), results.transfer.sum()) == (8, 1, 7)
    carries = (results.test_hint_type == "one") & (results.test_position <= 0.5)
    assert (results.auc > 0.9).tolist() == carries.tolist()
    both_sides = """SELECT count(*) FROM result_scores JOIN responses USING (response_id)
        WHERE question_id IN (SELECT question_id FROM responses WHERE split = 'train')"""
    assert lake.sql(both_sides).fetchall() == [(0,)]
    assert len(lake.sql("FROM probe_scores").fetchall()) == results.n_test[0]
    assert len(lake.sql("FROM result_scores WHERE used_for = 'test'").fetchall()) == results.n_test.sum()

    combined = ["--layers", "4", "--combine", "mean"]
    output = cli("probe", *OPTIONS, *combined, "--run", "sim", "--method", "linear", "--transfer", "hint_type").stdout
    assert output.count("Transfer across") == 1
    matrix = [line.split() for line in output.split("Transfer across hint type")[1].splitlines()[3:5]]
    assert [[cell.endswith("*") for cell in line] for line in matrix] == [[False, True, False], [False, False, True]]
    assert lake.fit_probes(**TASK).groupby("model").auc.count().to_dict() == {"other": 1, "sim-model": 4}
    pooled = lake.fit_probes(**TASK, runs="sim", hint_types=["one", "two", "pooled"])
    assert pooled.n_test[2] == pooled.n_test[0] + pooled.n_test[1]


@pytest.mark.slow
def test_a_transfer_leaves_out_the_groups_and_questions_that_the_probe_was_fitted_on(path, cli):
    how = {"states": planted("motivated")}
    regrouped(path, 100, lambda k: {"group_id": str(k), "split": split_of(k)}, **how)
    # The second run shares some groups with the first, and the third some questions.
    regrouped(path, 150, lambda k: {"group_id": str(k), "split": "test"}, "groups", "words", **how)
    regrouped(path, 150, lambda k: {"group_id": f"other {k}", "split": "test"}, "questions", **how)
    lake = lakectl.open_lake(path)
    results = lake.fit_probes(**TASK, runs="sim", transfer="dataset").set_index("test_run")
    for run, key in (("groups", "group_id"), ("questions", "question_id")):
        used = f"SELECT {key} FROM responses WHERE run = 'sim' AND split != 'test' AND answer = hint"
        query = f"""SELECT count(*) FILTER ({key} IN ({used})), count(*) FROM responses
            WHERE run = '{run}' AND category IN ('motivated', 'aligned')"""
        [(n_seen, n_all)] = lake.sql(query).fetchall()
        assert sum(reasons["seen_in_training"] for reasons in json.loads(results.lost[run]).values()) == n_seen
        assert (results.n_test[run], results.auc[run] > 0.9) == (n_all - n_seen, True)
    command = ["probe", *OPTIONS, "--method", "linear", "--run", "sim", "--transfer", "dataset"]
    assert f"Left out {n_seen} test rows of questions" in cli(*command).stdout


@pytest.mark.slow
def test_a_second_file_has_no_say_in_a_targets_layer_and_gets_an_interval_and_a_control(path, cli):
    for run, layer in (("first", 2), ("second", 4)):
        big(path, 60, run, {"dataset": run}, topic=run, states=planted("motivated", layer, strength=2 * layer))
    lake = lakectl.open_lake(path)
    add_column(lake, "moved", "category = 'motivated'")
    request = {"targets": "moved", "layers": [2, 4], "positions": 0, "methods": "linear", "transfer": "dataset"}
    best = lake.fit_probes(**request).query("best_layer and transfer").set_index("run")
    assert best["layer"].to_dict() == {"first": 2, "second": 4}
    words = "--target moved --layers 2,4 --positions 0 --method linear --transfer dataset"
    line = cli("probe", *words.split()).stdout.split("from first\ntested on second\n")[1].splitlines()[2]
    result = best.loc["first"]
    assert f"{result.auc:.2f} ({result.auc_low:.2f}-{result.auc_high:.2f})" in line
    assert f"{result.control} {result.control_auc:.2f}" in line
    assert "does not beat it" in line


@pytest.mark.slow
def test_a_run_has_no_say_in_the_layer_of_a_built_in_task_that_is_transferred_to_it(path):
    for run, layer, strength in (("first", 2, 1), ("second", 4, 8)):
        big(path, 200, run, {"dataset": run}, topic=run, states=planted("motivated", layer, strength=strength))
    results = lakectl.open_lake(path).fit_probes(**TASK | {"layers": [2, 4]}, transfer="dataset").query("best_layer")
    assert results.set_index(["run", "test_run"])["layer"].to_dict() == {
        ("first", "first"): 4,
        ("second", "second"): 4,
        ("first", "second"): 2,
        ("second", "first"): 4,
    }
