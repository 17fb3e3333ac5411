"""Lakes that the first release wrote."""

import json
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pytest

import lakectl
from lakectl import DamagedLakeError
from lakectl.lake.catalog import packs
from lakectl.lake.catalog.tables import TABLES
from lakectl.lake.storage.store import open_store

pytestmark = pytest.mark.usefixtures("stock_catalog")


@pytest.mark.slow
def test_a_lake_of_format_1_opens_whole(tmp_path):
    """The archive is never written again: later versions must read it as it is."""
    shutil.unpack_archive(Path(__file__).parents[1] / "lakes/format-1.tar.gz", tmp_path, filter="data")
    lake, expected = lakectl.open_lake(tmp_path / "lake"), json.loads((tmp_path / "expected.json").read_text())
    assert lake.verify()["ok"]
    for query, rows in expected["queries"].items():
        if "stale" in query:  # its last column. A verdict of the first release was reached by weaker rules.
            rows = [[*row[:-1], True] for row in rows]
        assert list(map(list, lake.sql(query).fetchall())) == rows
    states = lake.select(position=[0, 1, "mean"])
    assert np.nansum(states.values.astype(float) * np.arange(states.size).reshape(states.shape)) == pytest.approx(
        expected["states"]
    )
    scores = lake.probe(expected["probe_id"]).decision_function(lake.select("split = 'test'", layer=2, position=0))
    assert scores.tolist() == pytest.approx(expected["scores"], abs=1e-4)


@pytest.fixture
def _no_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


EDITS = [
    ("run/tiny-sums-fb*", '"layers": [2]', '"layers": [3]'),
    ("run/tiny-sums-fb*", '"positions": [0.0]', '"positions": [1.0]'),
    ("run/tiny-sums-fb*", '"block_size": 32', '"block_size": 16'),
    ("run/tiny-sums-fb*", '"setup": "', '"setup": "x'),
    ("run/tiny-sums-fb*", "final_norm", "final_nore"),
    ("plan/tiny-sums-fb*0.json", '"tip:A", "tip:B"', '"tip:B", "tip:A"'),
    ("plan/tiny-sums-fb*1.json", '"questions": ["', '"questions": ["0'),
    ("plan/tiny-sums-fb*2.json", "token_2", "token_3"),
    ("block/tiny-sums-fb*2.0000.json", '"idle", ', ""),
    ("block/tiny-sums-fb*2.0000.json", "c.2.1.0", "c.2.9.0"),
    ("fill/*4.0000.0000.json", '"block": 4', '"block": 5'),
    ("annotation/000003.json", '"key": "response_id"', '"key": "question_id"'),
    ("probe/*", '"error": null', '"error": "x"'),
]


@pytest.mark.usefixtures("_no_cache")
def test_an_unsealed_manifest_is_checked_against_the_rest_of_the_lake(released):
    for pattern, old, new in EDITS:
        [file] = released.glob(f"lake/commits/{pattern}")
        text, commit = file.read_text(), (file.parent.name, file.stem)
        assert open_store("lake").manifest(*commit)
        file.write_text(text.replace(old, new))  # and its claim with it, which is the same file
        with pytest.raises(DamagedLakeError, match="does not agree"):
            open_store("lake").manifest(*commit)
        file.write_text(text)


@pytest.mark.slow
@pytest.mark.usefixtures("_no_cache")
def test_the_model_mends_a_released_lake_and_its_manifests_are_then_sealed(released):
    lake = lakectl.open_lake("lake")
    run = next(run for run in lake.runs if "chats" in run)
    states, norm = lake.select(f"run = '{run}'"), released / f"lake/runs/{run}.final_norm.json"
    stored_norm = json.loads(norm.read_text())
    for file in (norm, *released.glob(f"lake/runs/{run}.zarr/residual/*")):
        file.unlink()
    outcome = lake.verify(repair=True, replay=2, model="tiny")
    assert (outcome["ok"], outcome["set_aside"], json.loads(norm.read_text())) == (True, [], stored_norm)
    np.testing.assert_allclose(lake.select(f"run = '{run}'"), states, atol=1e-4)
    assert all("seal" in json.loads(file.read_text()) for file in released.glob("lake/c*/*/*.json"))


@pytest.mark.slow
def test_a_steered_run_goes_with_its_parents_replies(released):
    next(released.glob("lake/tables/replies/tiny-sums-fb*.000000.0000.parquet")).unlink()
    lake = lakectl.open_lake("lake")
    outcome = lake.verify(repair=True)
    blocks = [commit["name"] for commit in outcome["set_aside"] if commit["kind"] == "block"]
    assert (outcome["ok"], [name.count("probe") for name in blocks]) == (True, [0, 0, 1])
    assert lake.sql("FROM responses WHERE parent IS NOT NULL").fetchall() == []


@pytest.mark.slow
def test_a_released_lake_is_packed_and_exported_whole(released, monkeypatch):
    # `shout` holds TRUE and FALSE, which the release took for text, and which an export stores as booleans.
    query = "SELECT * EXCLUDE (question_index, hint_index, shout) FROM responses ORDER BY response_id"
    lake = lakectl.open_lake("lake")
    rows = lake.sql(query).to_dicts()
    monkeypatch.setattr(packs, "PARTS_IN_A_PACK", 2)
    for kind in ("run", "plan", "block", "annotation"):
        packs.compact(open_store("lake"), kind)
    assert (len(list(released.glob("lake/packs/*"))), lake.sql(query).to_dicts()) == (4, rows)
    lake.export("all.lake", "strength IS NULL OR strength > 0")
    copy = lakectl.open_lake("all.lake")
    assert (copy.verify()["ok"], copy.sql(query).to_dicts()) == (True, rows)


def test_the_stock_catalog_has_what_duckdb_1_needs(released):
    """DuckDB 1 has no build for our Python. It lacks `if`, and refuses a view whose stored columns are out of date."""
    lakectl.open_lake("lake").info()
    with duckdb.connect("lake/catalog.duckdb", read_only=True) as catalog:
        assert catalog.sql("FROM duckdb_functions() WHERE function_name = 'if' AND NOT internal").fetchall()
        assert catalog.sql("FROM stored.replies").columns == list(TABLES["replies"].columns)
