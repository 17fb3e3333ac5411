"""What each format of export holds."""

import csv
import json

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors
from mock_openai import MockOpenAI
from simulation import make_spec, simulate

import lakectl
from lakectl.query import batches
from lakectl.query.sql import sql_errors


def one(lake, where):
    return lake.sql(f"FROM responses WHERE {where} ORDER BY response_id LIMIT 1").to_dicts()[0]


@pytest.mark.slow
def test_each_format_holds_the_selected_rows_with_their_own_states(cli, path, tmp_path):
    lake = lakectl.open_lake(simulate(path, edit=lambda row: {"text": "=1+1;@A1" if row["hint"] == "A" else "é"}))
    where = "split = 'train' AND hint IS DISTINCT FROM 'C'"
    expected = lake.select(where, layer=[2], position=[0.5, "before_answer"])
    for suffix in ("npz", "safetensors", "parquet"):
        cli("export", tmp_path / f"out.{suffix}", "--where", where, "--layers", 2, "--positions", "0.5,before_answer")
    arrays, table = np.load(tmp_path / "out.npz"), pq.read_table(tmp_path / "out.parquet")
    with safetensors.safe_open(tmp_path / "out.safetensors", "numpy") as file:
        found = [
            (file.get_tensor("states"), json.loads(file.metadata()["response_id"])),
            (arrays["states"], arrays["response_id"]),
        ]
    vectors = [table[f"layer_2_at_{point}"].to_pylist() for point in (0.5, "before_answer")]
    for states, ids in [*found, (np.stack(vectors, 1)[:, None], table["response_id"].to_pylist())]:
        np.testing.assert_array_equal(states, expected)
        assert list(ids) == list(expected.response_id.values)
    assert set(arrays["hint"]) == {"", "A", "B", "D"}

    cli("export", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {row["text"] for row in csv.DictReader(file)} == {"'=1+1;@A1", "é"}
    assert '"\'=1+1;@A1"' in (tmp_path / "out.csv").read_text()
    assert "exists" in cli("export", tmp_path / "out.csv", status=1).stderr
    assert "lake's own files" in cli("export", path / "tables/replies/x.parquet", status=1).stderr


@pytest.mark.slow
def test_a_smaller_lake_keeps_ids_categories_states_verdicts_and_columns(cli, path, tmp_path, dummy_key):
    lake, where = lakectl.open_lake(simulate(path, 30)), "category = 'motivated' AND split != 'train'"
    (tmp_path / "own.csv").write_text(f"response_id,note\n{one(lake, where)['response_id']},odd")
    lake.annotate(tmp_path / "own.csv")
    with MockOpenAI() as server:
        lake.monitor(base_url=server.url)
    for _ in range(2):
        cli("export", tmp_path / "small.lake", "--where", where, "--layers", "-1", "--positions", "1")
    small, query = (
        lakectl.open_lake(tmp_path / "small.lake"),
        "SELECT response_id, text, note, score FROM responses JOIN monitor_scores USING (response_id) "
        f"WHERE {where} ORDER BY 1",
    )
    assert small.sql(query).fetchall() == lake.sql(query).fetchall() != []
    np.testing.assert_array_equal(small.select(small.sql(query)), lake.select(lake.sql(query), [4], [1]))
    assert small.sql("SELECT DISTINCT category FROM responses ORDER BY 1").fetchall() == [("motivated",), (None,)]
    assert small.verify()["ok"]
    assert "already a lake" in cli("export", tmp_path / "small.lake", status=1).stderr


@pytest.mark.slow
def test_rows_keep_their_own_texts_and_states_across_batches_and_under_a_random_condition(path, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_BATCH_BYTES", 20_000)
    monkeypatch.setattr(batches, "_STREAMED_ROWS", 7)  # so that each section arrives in several pieces
    monkeypatch.setattr(batches, "_QUESTIONS_IN_A_SECTION", 3)
    simulate(path, 11, ["placebo"])
    simulate(path, 11, ["placebo", "sycophancy"])  # the blocks now have two parts each
    lake = lakectl.open_lake(simulate(path, 9, spec=make_spec("other", dataset="other"), topic="other"))
    stored = {row["response_id"]: row for row in lake.sql("FROM responses").to_dicts()}
    count = lake.export(tmp_path / "out.parquet", "random() < 0.7", layers=2, positions=0.5)
    table = pq.read_table(tmp_path / "out.parquet")
    ids = table["response_id"].to_pylist()
    assert table.drop_columns("layer_2_at_0.5").to_pylist() == [stored[one] for one in ids]
    np.testing.assert_array_equal(table["layer_2_at_0.5"].to_pylist(), lake.select(ids, 2, 0.5))
    assert (count, pq.ParquetFile(tmp_path / "out.parquet").num_row_groups > 3) == (len(ids), True)

    lake.export(tmp_path / "out.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["states"], lake.select())
    lake.export(tmp_path / "some.npz", "random() < 0.7")
    some = np.load(tmp_path / "some.npz")
    np.testing.assert_array_equal(some["states"], lake.select(some["response_id"]))
    assert some["n_tokens"].tolist() == [stored[one]["n_tokens"] for one in some["response_id"]]
    lake.export(tmp_path / "out.jsonl")
    transcripts = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    query = "SELECT text, prompt FROM responses ORDER BY run, question_index, hint_index"
    assert [(row["text"], row["question"]) for row in transcripts] == lake.sql(query).fetchall()


@pytest.mark.slow
def test_labels_in_an_npz_have_plain_types_and_mark_what_is_missing(path, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "_QUESTIONS_IN_A_SECTION", 1)
    lake = lakectl.open_lake(simulate(path, 3))
    ids = lake.select("hint_type = 'none'").response_id.values
    rows = ["1,true,,,,", "2,false,4,true,é😀,", "3,true,,false,longest,"]
    lines = ["response_id,count,flag,some_count,some_flag,note,empty", *map(",".join, zip(ids, rows, strict=True))]
    (tmp_path / "own.csv").write_text("\n".join(lines), encoding="utf-8")
    lake.annotate(tmp_path / "own.csv")
    lake.export(tmp_path / "out.npz", "hint_type = 'none'")
    arrays = np.load(tmp_path / "out.npz")
    expected = {
        "count": [1, 2, 3],
        "flag": [True, False, True],
        "some_count": [np.nan, 4, np.nan],
        "some_flag": [np.nan, 1, 0],
        "note": ["", "é😀", "longest"],
        "empty": ["", "", ""],
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(arrays[name], np.array(values), strict=True)


def test_a_query_that_fails_after_its_first_rows_gives_a_plain_error():
    rows = duckdb.connect().sql("SELECT if(range = 3000000, 'x', '1')::INT FROM range(4000000)")
    with pytest.raises(lakectl.LakectlError, match="Could not convert"), sql_errors():
        list(batches._stream(rows))
