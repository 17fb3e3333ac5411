"""Missing and changed files, slow copies, and their repair. `benchmarks/damage.py` tries every file."""

import errno
import shutil
from io import FileIO
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from faults import Killed, fail_at
from harm import HARMS, assert_mended, check_copy, check_harm, files_of, history, quick_study, readings, study
from simulation import make_spec, simulate

import lakectl
from lakectl import DamagedLakeError
from lakectl.console.verbs import upkeep

pytestmark = pytest.mark.usefixtures("stock_catalog")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "lake"
    with quick_study():
        moments = history(path)
    whole = readings(path)
    assert None not in whole
    return path, whole, moments


@pytest.fixture(autouse=True)
def _quick():
    with quick_study():
        yield


def both(name):
    return [f"commits/{name}.json", f"claims/{name}.json"]


DERIVED = [
    "lake.json",
    "commits/label/000001.json",
    "commits/run/sim.json",
    "claims/plan/sim.000001.json",
    "commits/pack/replies.000000.json",
    "claims/pack/replies.000000.json",
    "packs/labels.000000.parquet",
    "runs/sim.zarr/zarr.json",
    "runs/sim.zarr/question/c/0",
    "runs/sim.zarr/residual/c.0.1.0.0.0",
    "runs/sim.zarr/capture_1/residual/c.1.0.0.0.0",
    "runs/sim.final_norm.json",
    "tables/runs/sim.parquet",
    "tables/questions/sim.000001.parquet",
    "catalog.duckdb",
]


@pytest.mark.slow
@pytest.mark.parametrize("harm", HARMS)
def test_what_is_derived_or_held_twice_is_rebuilt_and_nothing_is_set_aside(original, path, harm):
    _, outcome = check_harm(original[0], path, DERIVED, harm, original[1])
    assert outcome["set_aside"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "harm", "kinds"),
    [
        ([*both("label/000001"), "packs/labels.000000.parquet"], "delete", "label probe result"),
        (both("annotation/000000"), "flip", "annotation probe result"),
        (both("block/sim.000000.0000"), "delete", "block fill label annotation probe result"),
        (both("run/sim"), "flip", "run plan block fill verdict label annotation probe result"),
        (both("plan/sim.000002"), "cut", "plan fill"),
        (both("fill/sim.000001.0000.0000"), "delete", ""),
        (["tables/probe_scores/r.parquet"], "delete", "result"),
    ],
)
def test_what_is_lost_raises_and_is_set_aside_with_what_rests_on_it(original, path, names, harm, kinds):
    raised, outcome = check_harm(original[0], path, names, harm, original[1])
    assert (raised, {commit["kind"] for commit in outcome["set_aside"]}) == (True, set(kinds.split()))


@pytest.mark.parametrize(("order", "seed"), [("cp", 0), ("rsync", 1), ("random", 2)])
def test_a_slow_copy_of_a_live_lake(original, path, order, seed):
    check_copy(original[2], path, order, seed, original[1])


def test_a_stray_copy_of_a_part_is_set_aside_alone(original, path):
    shutil.copytree(original[0], path)
    shutil.copy(path / "tables/labels/000001.parquet", path / "tables/labels/000001 (copy).parquet")
    assert (lakectl.open_lake(path).verify(repair=True)["ok"], readings(path)) == (True, original[1])


@pytest.mark.parametrize("name", ["claims/label/000000.json", "tables/labels/000000.parquet"])
def test_a_repair_stops_at_a_read_error_and_sets_nothing_aside(original, path, monkeypatch, name):
    shutil.copytree(original[0], path)
    (path / "commits/label/000000.json").unlink()
    lake = lakectl.open_lake(path)

    def failing(file):
        if Path(file) == path / name:
            raise OSError(errno.EIO, "Input/output error")
        return FileIO(file)

    monkeypatch.setattr("lakectl.lake.storage.folder.FileIO", failing)
    with pytest.raises(OSError, match="Input/output"):
        lake.verify(repair=True)
    assert not (path / "set-aside").exists()


def test_a_lost_manifest_makes_no_difference_while_its_claim_is_there(original, path):
    shutil.copytree(original[0], path, ignore=shutil.ignore_patterns("commits"))
    assert readings(path) == original[1]


@pytest.mark.parametrize("step", [3, 60])
def test_a_repair_that_is_killed_can_be_run_again(original, path, monkeypatch, step):
    source, whole, _ = original
    shutil.copytree(source, path)
    for name in both("block/sim.000001.0000"):
        (path / name).unlink()
    with monkeypatch.context() as patch:
        fail_at(patch, step, kill=True)
        with pytest.raises(Killed):
            lakectl.open_lake(path).verify(repair=True)
    assert_mended(path, whole)


def test_a_repair_deletes_nothing_and_says_what_to_run_again(original, path, cli):
    shutil.copytree(original[0], path)
    lake, name = lakectl.open_lake(path), "tables/replies/sim.000001.0000.parquet"
    lake.select()
    for file in (path / name, *path.glob("packs/replies.*")):
        file.unlink()
    before = {(path / name).read_bytes() for name in files_of(path) if not name.startswith("catalog.")}
    assert name in cli("verify", status=1).stdout
    said = CliRunner().invoke(upkeep.verify, ["--repair", "--lake", str(path)], catch_exceptions=False).stdout
    assert ("Set aside block: sim.000001.0000" in said, "ingest or steer; capture" in said) == (True, True)
    assert before <= {(path / name).read_bytes() for name in files_of(path)}
    study(path)  # under the same names, which a lake that has been open all along must not take for the old commits
    np.testing.assert_array_equal(lake.select(), lakectl.open_lake(original[0]).select())


def test_damaged_results_stop_only_what_reads_them(original, path, cli, tmp_path):
    shutil.copytree(original[0], path)
    (path / "tables/probe_scores/r.parquet").unlink()
    lake = lakectl.open_lake(simulate(path, 4, spec=make_spec("other")))
    assert (lake.export(tmp_path / "rows.csv"), lake.sql("SELECT auc FROM probe_results").fetchall()) == (28, [(0.75,)])
    with pytest.raises(DamagedLakeError, match=r"r\.parquet is missing"):
        lake.sql("SELECT count(*) FROM result_scores")
    shutil.copy(original[0] / "tables/probe_scores/r.parquet", path / "tables/probe_scores")
    assert lake.sql("SELECT count(*) FROM result_scores").fetchall() == [(1,)]


def test_replies_that_failed_need_no_states(path, tmp_path):
    def states(spec, row):
        values = np.ones((3, 5, 16), np.float32)
        values[0 if row["hint"] == "A" else 1 :] = np.nan if row["finish_reason"] == "failed" else 1
        return values

    def edit(row):
        return {"finish_reason": "failed"} if row["hint"] == "A" or row["question_id"] < "8" else {}

    lake = lakectl.open_lake(simulate(path, 8, states=states, edit=edit))
    lake.export(tmp_path / "small.lake")
    small = lakectl.open_lake(tmp_path / "small.lake")
    assert (lake.verify()["ok"], small.verify()["ok"]) == (True, True)
    np.testing.assert_array_equal(small.select(), lake.select())
