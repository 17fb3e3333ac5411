"""Exports that replace an earlier one, are stopped, or run out of room."""

import json
import resource
import signal

import pytest
from simulated_traces import add_answer_probabilities
from simulation import simulate
from sweeps import TASK, add_column, big

import lakectl
from lakectl import LakectlError
from lakectl.lake.catalog.answers import commit_labels
from lakectl.lake.storage.store import open_store
from lakectl.lake.upkeep import excerpt


def answers(path):
    return lakectl.open_lake(path).sql("SELECT response_id, answer, category FROM responses ORDER BY 1").fetchall()


@pytest.mark.slow
def test_an_exported_lake_is_replaced_whole_or_not_at_all(path, tmp_path, monkeypatch):
    lake, small = lakectl.open_lake(simulate(path, 2)), tmp_path / "out/small.lake"
    lake.export(small)
    before = answers(path)
    label = {"response_id": before[0][0], "run": "sim", "answer": "E", "answer_source": "corrected"}
    commit_labels(open_store(path), [label])
    with pytest.raises(LakectlError, match="--overwrite"):
        lake.export(small)

    def stop(source, target, table):
        assert answers(small) == before  # as a kill at this moment would leave it
        with pytest.raises(LakectlError, match="has not finished"):
            lakectl.open_lake(target.folder.root)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(excerpt, "copy_packs", stop)
        with pytest.raises(KeyboardInterrupt):
            lake.export(small, overwrite=True)
    assert list(small.parent.iterdir()) == [small]
    lake.export(small, overwrite=True)
    assert answers(small) == answers(path) != before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "lacking"),
    [
        (lambda lake: lake.fit_probes(**TASK), "probes: "),
        (lambda lake: add_column(lake, "odd", "question_index % 2"), "annotations: "),
        (lambda lake: add_answer_probabilities(lake.path, "question_index = 0"), "traces: "),
    ],
    ids=["probe", "column", "trace"],
)
def test_overwrite_waits_until_the_work_done_in_an_export_is_merged(path, tmp_path, work, lacking):
    lake, small = lakectl.open_lake(big(path, 48)), tmp_path / "small.lake"
    lake.export(small, layers=2)
    work(lakectl.open_lake(small))

    def held():
        tables = ("probes", "responses", "answer_probabilities")
        return [lakectl.open_lake(small).sql(f"FROM {table} ORDER BY ALL").fetchall() for table in tables]

    before = held()
    with pytest.raises(LakectlError, match=f"{lacking}.*lakectl merge"):
        lake.export(small, overwrite=True)
    assert held() == before
    lake.merge(small)
    lake.export(small, overwrite=True)
    assert held() == before


def test_overwrite_never_replaces_a_lake_with_runs_of_its_own_or_other_files(path, tmp_path):
    lake, other, notes = lakectl.open_lake(simulate(path, 1)), simulate(tmp_path / "b.lake", 1), tmp_path / "c.lake"
    notes.mkdir()
    (notes / "thesis.tex").touch()
    for output, message in ((path, "being read"), (other, "never overwritten"), (notes, "not a lake")):
        with pytest.raises(LakectlError, match=message):
            lake.export(output, overwrite=True)
    assert (len(answers(other)), (notes / "thesis.tex").exists()) == (5, True)


def test_an_export_keeps_the_users_own_files_and_a_lake_that_was_set_aside(path, tmp_path):
    lake, small = lakectl.open_lake(simulate(path, 1)), tmp_path / "small.lake"
    (small / ".git").mkdir(parents=True)
    lake.export(small)
    (small / "notes.txt").touch()
    inner = simulate(small / "inner.lake", 1)
    lake.export(small, layers=2, overwrite=True)
    assert ((small / ".git").exists(), (small / "notes.txt").exists(), len(answers(inner))) == (True, True, 5)
    for file in inner.glob("c*/run/sim.json"):
        file.unlink()
    lakectl.open_lake(inner).verify(repair=True)
    with pytest.raises(LakectlError, match="never overwritten"):
        lake.export(inner)


def test_a_file_that_cannot_be_written_whole_gives_one_message(cli, path, tmp_path):
    simulate(path, 4)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for suffix in ("safetensors", "npz", "parquet", "csv", "jsonl", "lake"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            result = cli("export", tmp_path / f"out/rows.{suffix}", status=1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert ("free space" in result.stderr, list((tmp_path / "out").iterdir())) == (True, [])
    signal.signal(signal.SIGXFSZ, handler)


def test_transcripts_keep_their_groups_and_splits(path, tmp_path):
    lake = lakectl.open_lake(simulate(path, 4))
    lake.export(tmp_path / "rows.jsonl")
    rows = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    expected = lake.sql("SELECT question, group_id, split FROM questions").fetchall()
    assert {(row["question"], row["group"], row["split"]) for row in rows} == set(expected)
