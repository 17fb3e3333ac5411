"""An exported lake holds the same replies whether its files are copied or encoded again."""

import shutil

import pytest
import xarray as xr
from simulation import make_spec, simulate

import lakectl
from lakectl import DamagedLakeError
from lakectl.lake.catalog import packs
from lakectl.lake.catalog.answers import commit_labels
from lakectl.lake.storage.store import open_store
from lakectl.lake.upkeep import excerpt_blocks

pytestmark = pytest.mark.slow
REPLIES = "SELECT * EXCLUDE (question_index, hint_index, follow_rate) FROM responses"


@pytest.fixture(autouse=True)
def small_packs(monkeypatch):
    monkeypatch.setattr(packs, "PARTS_IN_A_PACK", 2)


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    """Its question axis has a gap, and its first blocks have two commits each."""
    path, spec = tmp_path_factory.mktemp("grown") / "lake", make_spec(token_layers=[2], n_features=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packs, "PARTS_IN_A_PACK", 2)
        simulate(path, 10, ["placebo"], spec)
        return simulate(path, 19, ["placebo", "sycophancy"], spec)


def assert_is_part_of(path, source, where="true"):
    lake = lakectl.open_lake(path)
    rows = set(map(repr, lake.sql(REPLIES).fetchall()))
    chosen, every = (set(map(repr, source.sql(f"{REPLIES} WHERE {one}").fetchall())) for one in (where, "true"))
    assert chosen <= rows <= every
    states = lake.select()
    ids = states.response_id.values
    xr.testing.assert_identical(states, source.select(ids, states.layer.values))
    xr.testing.assert_identical(lake.tokens(ids, 2), source.tokens(ids, 2))
    assert lake.verify()["ok"]


def test_a_whole_lake_is_copied_without_encoding_anything(grown, path, monkeypatch):
    for name in ("encode_shard", "encode_rows", "group_files"):
        monkeypatch.delattr(excerpt_blocks, name)
    (source := lakectl.open_lake(grown)).export(path)
    assert_is_part_of(path, source)
    assert len(list(path.glob("packs/replies.*"))) == len(list(grown.glob("packs/replies.*"))) > 1


@pytest.mark.parametrize(
    ("where", "layers"),
    [
        ("hint = 'B'", None),
        ("question_index >= 8", None),
        ("question_index != 3", [2]),
        ("hint = 'A' OR hint = 'C' AND question_index % 2 = 0", None),
    ],
)
def test_no_file_brings_along_a_reply_that_was_left_out(grown, path, where, layers):
    (source := lakectl.open_lake(grown)).export(path, where, layers=layers)
    assert_is_part_of(path, source, where)
    twins = f"hint_type = 'none' AND question_id IN (SELECT question_id FROM responses WHERE {where})"
    expected = source.sql(f"SELECT response_id FROM responses WHERE {where} OR {twins} ORDER BY 1").fetchall()
    assert lakectl.open_lake(path).sql("SELECT response_id FROM responses ORDER BY 1").fetchall() == expected
    with_tokens = [one for group in path.glob("runs/sim.tokens/2.*") for one in xr.open_zarr(group).attrs["replies"]]
    assert sorted(with_tokens) == [one for (one,) in expected]


def test_a_later_answer_reaches_the_copy_of_a_packed_part_and_damage_does_not(grown, path, tmp_path):
    source = lakectl.open_lake(shutil.copytree(grown, path))
    [(first,)] = source.sql("SELECT response_id FROM responses WHERE question_index = 0 AND hint_index = 0").fetchall()
    commit_labels(open_store(path), [{"response_id": first, "run": "sim", "answer": "E", "answer_source": "corrected"}])
    source.export(tmp_path / "copy.lake")
    assert_is_part_of(tmp_path / "copy.lake", source)
    shard = path / "runs/sim.zarr/residual/c.1.0.0.0.0"
    shard.write_bytes(b"?" + shard.read_bytes()[1:])
    with pytest.raises(DamagedLakeError, match="verify --repair"):
        source.export(tmp_path / "damaged.lake")
    assert not (tmp_path / "damaged.lake").exists()
