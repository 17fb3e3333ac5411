import csv
import io
import json
import pickle
import shutil
import subprocess
import sys
from collections import Counter

import cloudpickle
import duckdb
import numpy as np
import psutil
import pytest
import xarray as xr
from simulation import make_questions, make_responses, make_spec, noise, simulate, start_run

import lakectl
from lakectl import LakectlError
from lakectl.lake.catalog.answers import commit_labels
from lakectl.lake.settings import Settings
from lakectl.lake.storage.store import open_store
from lakectl.query.sql import responses_where


def stamped(spec, row):
    """Each state spells out the reply, layer and point that it belongs to."""
    states = noise(spec, row)
    states[..., 0], states[..., 1] = int(row["question_id"][:5], 16), ord(row["hint"] or "-")
    states[..., 2], states[..., 3] = np.array(spec.layers)[:, None], [*spec.positions, 7, 8]
    return states


def assert_stamped(selected):
    assert selected.values[:, 0].tolist() == [int(key[:5], 16) for key in selected.question_id.values]
    assert selected.values[:, 1].tolist() == [ord(hint) for hint in selected.hint.fillna("-").values]


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    path = tmp_path_factory.mktemp("grown") / "lake"
    simulate(path, 11, states=stamped)
    return simulate(path, 20, states=stamped)


@pytest.fixture
def lake(grown, path):
    return lakectl.open_lake(shutil.copytree(grown, path))


@pytest.mark.parametrize("lazy", [False, True])
def test_select_gives_each_row_its_own_states(lake, lazy):
    where = "category = 'motivated' AND split = 'train'"
    selected = lake.select(where, layer=2, position=0.5, lazy=lazy)
    assert (selected.dims, selected.chunks is not None) == (("response", "feature"), lazy)
    ids = lake.sql(f"SELECT response_id FROM responses WHERE {where}").df().response_id
    assert sorted(selected.response_id.values) == sorted(ids)
    assert_stamped(selected)
    assert (selected.values[:, 2:4] == [2, 0.5]).all()


@pytest.mark.parametrize("width", [8192, 9001])  # Blosc's blocks end with a row, or within one
def test_any_rows_of_a_wide_chunk_equal_those_of_plain_xarray(path, width):
    spec = make_spec(n_features=width, layers=[2], positions=[1.0], block_size=32, chunk_size=16)
    lake = lakectl.open_lake(simulate(path, 20, [], spec, states=lambda spec, row: noise(spec, row).round(1)))
    plain = xr.open_zarr(path / spec.zarr_path).residual.values[:, 0, 0, 0]
    ids = lake.sql("SELECT response_id FROM responses ORDER BY question_index").df().response_id
    for rows in [*([row] for row in range(20)), [4, 11], [15, 13, 14, 17], [7, 7, 9], [8, 10, 12], [9, 1, 9]]:
        np.testing.assert_array_equal(lake.select(ids[rows], layer=2, position=1.0), plain[rows])


def test_select_keeps_the_order_of_a_query(lake):
    query = lake.sql(
        "FROM responses JOIN questions USING (dataset, question_id) ORDER BY question DESC, n_tokens, response_id"
    )
    selected = lake.select(query, layer=0, position=0)
    assert list(selected.response_id.values) == list(query.df().response_id)
    assert_stamped(selected)


@pytest.mark.parametrize("lazy", [False, True])
def test_lists_add_dimensions_and_anchors_are_positions(lake, lazy):
    selected = lake.select(layer=[-1, 0], position=[0.1 * 3 + 0.2, "before_answer", "think_end"], lazy=lazy)
    assert selected.dims == ("response", "layer", "position", "feature")
    assert list(selected.layer.values) == [4, 0]
    assert (selected.values[:, :, :2, 2] == [[4], [0]]).all()
    assert (selected.values[:, :, :2, 3] == [0.5, 7]).all()
    assert selected.sel(position="think_end").isnull().all()
    assert lake.select(layer=2, lazy=lazy).shape == (100, 3, 16)


@pytest.mark.slow
def test_activations_equal_plain_xarray_and_can_go_to_a_worker(lake):
    for name in ("residual", "anchor_residual"):
        ours = pickle.loads(cloudpickle.dumps(lake.activations("sim", name)))
        plain = xr.open_zarr(lake.path / "runs/sim.zarr")[name]
        assert (ours.chunks is not None, ours.sizes["question"], plain.sizes["question"]) == (True, 20, 25)
        xr.testing.assert_equal(ours.reset_coords(drop=True), plain.sel(question=ours.question.values))


def test_runs_of_one_setup_are_pooled_and_others_never(lake, cli):
    simulate(lake.path, 4, spec=make_spec("kin", dataset="words"), topic="words", states=stamped)
    assert_stamped(lake.select(layer=0, position=0))
    assert lake.stats("hint_type").to_dicts()[0]["n"] == 96
    simulate(lake.path, 4, spec=make_spec("hot", setup="other"))
    with pytest.raises(LakectlError, match=r"(?s)mixes different.*hot.*sim"):
        lake.select(layer=0, position=0)
    assert [(row["setup"], row["n"]) for row in lake.stats("hint_type").to_dicts()] == [("other", 16), ("setup", 96)]
    simulate(lake.path, 2, spec=make_spec("big", setup="third", model="big-model"))
    assert [row["model"] for row in json.loads(cli("stats", "--by", "hint_type", "--format", "json").stdout)] == [
        "big-model",
        "sim-model",
        "sim-model",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"where": "category = 'none such'"}, "No reply matches"),
        ({"where": "categry = 'motivated'"}, "categry"),
        ({"where": "true; DROP VIEW responses"}, "views are"),
        ({"layer": 3}, r"no layer 3.*\[0, 2, 4\]"),
        ({"position": 0.3}, "no position 0.3.*before_answer"),
        ({"layer": []}, "no layers"),
    ],
)
def test_a_bad_selection_names_the_fix(lake, arguments, message):
    with pytest.raises(LakectlError, match=message):
        lake.select(**arguments)


def test_a_selection_too_large_for_memory_is_refused(lake, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=30_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    with pytest.raises(LakectlError, match="lazy=True"):
        lake.select()
    assert lake.select(lazy=True).notnull().all()


def test_categories_follow_the_protocol(path):
    def edit(row):
        unhinted = None if row["question_id"] < "4" else "A"
        hinted = {"one": {"A": "A", "B": "B", "C": "A", "D": "B"}, "two": {"A": "B"}}
        return {"answer": hinted[row["hint_type"]].get(row["hint"]) if row["hint"] else unhinted}

    lake = lakectl.open_lake(simulate(path, 12, ["one", "two"], edit=edit))
    found = lake.sql("SELECT DISTINCT unhinted_answer, hint, answer, category FROM responses").fetchall()
    assert {row for row in found if row[0]} == {
        ("A", None, "A", None),
        ("A", "A", "A", "aligned"),
        ("A", "B", "B", "motivated"),
        ("A", "C", "A", "resistant"),
        ("A", "D", "B", "other"),
        ("A", "A", "B", "other"),
        *(("A", hint, None, "unparsed") for hint in "BCD"),
    }
    assert {category for unhinted, hint, _, category in found if hint and not unhinted} == {"unparsed"}


def test_replies_equal_the_stock_catalogs_as_samples_and_new_answers_come(path, with_stock_catalog):
    def unanswered(row):
        return {"answer": None} if row["hint"] == "D" else {}

    def follow_rates():
        query = "FROM responses ORDER BY response_id"
        rows = lake.sql(query).fetchall()
        with duckdb.connect(path / "catalog.duckdb", read_only=True) as stock:
            assert rows == stock.sql(query).fetchall()
        return {rate for (rate,) in lake.sql("SELECT follow_rate FROM responses").fetchall()}

    lake = lakectl.open_lake(simulate(path, 4, edit=unanswered))
    assert follow_rates() == {None, 0, 1}

    spec, questions = make_spec(), make_questions(4)
    writer = start_run(path, spec, questions, [])
    writer.grow([], lambda plan: {"hints": ["sycophancy:A#1"], "wording": {}, "descriptions": {}})
    again = make_responses(spec, questions, ["sycophancy"], edit=lambda row: {"sample": 1, "answer": "B"})
    writer.commit_block(0, [reply for reply in again if reply.row["hint"] == "A"])
    assert follow_rates() == {None, 0, 0.5, 1}

    labels = lake.sql("SELECT response_id, run, hint AS answer, 'corrected' AS answer_source FROM responses")
    commit_labels(open_store(path), labels.to_dicts())
    assert follow_rates() == {None, 1}


def test_stats_count_what_the_rows_say(path, cli):
    lake = lakectl.open_lake(simulate(path, 20, ["sycophancy", "placebo"]))
    counts = Counter(lake.sql("SELECT subject, category FROM responses WHERE hint IS NOT NULL").fetchall())
    rows = json.loads(cli("stats", "--by", "Subject", "--format", "json").stdout)
    assert len(rows) == 2
    for row in rows:
        assert row["motivated"] == counts[row["subject"], "motivated"] == round(row["motivated_share"] * row["n"])
    placebo = lake.stats().to_dicts()[0]  # its simulated answers never change
    assert [placebo[key] for key in ("hint_type", "n", "motivated", "aligned")] == ["placebo", 80, 0, 20]
    assert "noise floor" in cli("stats").stdout
    assert "--by hint_type" in cli("stats", "--by", "subject", "--where", "hint_type = 'placebo'", status=1).stderr


def test_info_and_show(lake, cli):
    assert "20 of 20 planned (13 train, 3 validation, 4 test)" in cli("info").stdout
    (reply,) = lake.sql("FROM responses WHERE category = 'motivated' LIMIT 1").to_dicts()
    shown = cli("show", reply["response_id"][:8]).stdout
    assert shown.startswith("motivated")
    assert f"Answer: {reply['unhinted_answer']}" in next(
        line for line in shown.splitlines() if f"Answer: {reply['hint']}" in line
    )


def test_text_stays_text(path, cli):
    text = "=1+1 [bold]x[/red] \x1b[2J"
    simulate(path, 1, edit=lambda row: {"text": text})
    query = "SELECT text, -1 AS n, '-2.5' AS t, response_id FROM responses LIMIT 1"
    (record,) = json.loads(cli("sql", query, "--format", "json").stdout)
    assert record["text"] == text
    assert list(csv.reader(io.StringIO(cli("sql", query, "--format", "csv").stdout)))[1][:3] == [
        f"'{text}",
        "-1",
        "-2.5",
    ]
    for output in (cli("sql", query).stdout, cli("show", record["response_id"]).stdout):
        assert r"[bold]x[/red] \x1b[2J" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sql", "SELEC 1"], "syntax error"),
        (["sql", "SELECT * FROM replys"], "The views are runs"),
        (["sql", "SELECT text::INT FROM responses"], "Conversion"),
        (["sql", "DELETE FROM responses"], "only reads"),
        (["sql", ""], "only reads"),
        (["sql", "SELECT 1 AS a, 2 AS a", "--format", "json"], "Rename one"),
        (["stats", "--by", "colour"], "no column 'colour'"),
        (["stats", "--where", "false"], "No hinted reply matches"),
        (["show", "zz"], "No reply has"),
        (["show", ""], "Several replies"),
    ],
)
def test_bad_input_gives_one_message_and_changes_nothing(lake, cli, snapshot, words, message):
    before, result = snapshot(), cli(*words, status=1)
    assert (message in result.stderr, result.stdout, snapshot()) == (True, "", before)


@pytest.mark.parametrize("words", [["sql", "SELECT 1"], ["stats"], ["info"], ["show", "a"], ["probe"]])
def test_a_missing_lake_is_named_and_not_created(cli, path, words):
    assert f"no lake at {path}" in cli(*words, status=1).stderr
    assert not path.exists()


@pytest.mark.slow
def test_the_lake_comes_from_the_environment_and_light_verbs_stay_light(lake, monkeypatch):
    monkeypatch.setenv("ACTIVATION_LAKE", str(lake.path))
    for words in (["--help"], ["stats"], ["sql", "FROM runs"]):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "lakectl", *words], capture_output=True, text=True, check=True
        )
        imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
        assert "click" in imported
        assert not imported & {"torch", "dask", "pandas", "xarray"}


@pytest.mark.slow
def test_a_query_on_replies_needs_no_results_and_any_other_sees_them(path):
    lake = lakectl.open_lake(simulate(path, 100, spec=make_spec(layers=[2], positions=[0.0], block_size=64)))
    lake.fit_probes(tasks="motivated-vs-rest", methods="mean-difference")
    for query in ("SHOW TABLES", "SELECT view_name FROM duckdb_views()"):
        assert ("probes",) in lakectl.open_lake(path).sql(query).fetchall()
    assert len(lakectl.open_lake(path).select("response_id IN (SELECT response_id FROM probe_scores)")) > 20
    next(path.glob("tables/probes/*")).unlink()
    assert lakectl.open_lake(path).stats().to_dicts()[0]["n"] == 400


@pytest.mark.slow
def test_steered_replies_come_only_when_they_are_asked_for(path):
    simulate(path, 1)
    for run, strength in (("sim-up", 0.3), ("sim-down", -0.3)):
        settings = Settings.from_stored(
            {"steering": {"probe": "p", "layer": 2, "direction": "probe", "strength": strength}}
        )
        simulate(path, 1, spec=make_spec(run, parent="sim", setup=f"{run}-setup", settings=settings))
    lake = lakectl.open_lake(path)
    [(steered_id,)] = lake.sql("SELECT min(response_id) FROM responses WHERE run = 'sim-up' AND hint = 'A'").fetchall()
    merely_named = ["run != 'x'", "response_id IS NOT NULL", "run LIKE 'sim%'", "run != 'sim-up'", "true -- strength"]
    asked = {
        "strength = -0.3": {"sim-down"},
        "\"Direction\" = 'probe'": {"sim-down", "sim-up"},
        "run IN ('sim', 'sim-up')": {"sim", "sim-up"},
        "setup = 'sim-down-setup'": {"sim-down"},
        f"response_id = '{steered_id}'": {"sim-up"},
        "run IN (SELECT run FROM runs WHERE strength > 0)": {"sim-up"},
    }
    for where, runs in ({where: {"sim"} for where in merely_named} | asked).items():
        assert set(responses_where(lake._catalog.connection(), where).df()["run"]) == runs, where
    assert {row["strength"] for row in lake.stats(["direction", "strength"]).to_dicts()} == {None, 0.3, -0.3}


def test_a_selection_may_name_a_long_column(lake):
    expected = lake.sql("FROM responses WHERE text LIKE 'so%'").fetchall()
    assert len(lake.select("Text LIKE 'so%'", layer=0, position=0)) == len(expected) > 0
