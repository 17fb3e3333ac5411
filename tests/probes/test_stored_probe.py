from collections import Counter

import numpy as np
import pytest
from simulation import noise, planted
from sklearn.metrics import roc_auc_score
from sweeps import TASK, big

import lakectl
from lakectl import LakectlError
from lakectl.probes.stored import default_probe


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices",
    [
        {"methods": "rfm"},
        {"layers": -1, "recipe": "paper"},
        {"layers": [2, 4], "positions": [0, "before_answer"], "combine": "concat", "recipe": "paper"},
        {"positions": "all", "combine": "mean", "methods": "mean-difference"},
    ],
)
def test_a_loaded_probe_gives_the_stored_scores_and_they_give_the_stored_auc(lake, choices):
    (result,) = lake.fit_probes(**TASK | choices).itertuples()
    probe = lake.probe(result.probe_id)
    rows = lake.sql("FROM probe_scores JOIN responses USING (response_id) ORDER BY n_tokens, response_id")
    states, stored = lake.select(rows, layer=probe.layers, position=probe.positions), rows.df()
    np.testing.assert_allclose(probe.decision_function(states), stored.score, atol=1e-6)
    np.testing.assert_array_equal(probe.predict(states), stored.prediction == "motivated")
    assert Counter(stored.split) == {"test": result.n_test}
    assert len(lake.sql("FROM result_scores WHERE used_for = 'validation'").fetchall()) == result.n_validation
    assert roc_auc_score(stored.category == "motivated", stored.score) == pytest.approx(result.auc)
    assert (stored.category == stored.prediction).mean() == pytest.approx(result.accuracy)
    assert result.auc_low <= result.auc <= result.auc_high
    with pytest.raises(LakectlError, match="Select them with"):
        probe.predict(states.values[..., :3])
    with pytest.raises(LakectlError, match=r"from layer \[0\]"):
        probe.predict(lake.select(rows, layer=0, position=probe.positions))


def test_the_leading_direction_is_the_planted_one(lake):
    for probe_id in lake.fit_probes(**TASK | {"methods": ["rfm", "linear"]}).probe_id:
        assert lake.probe(probe_id).directions()[0, 3] > 0.9


@pytest.mark.slow
def test_the_paper_recipe_reads_the_last_layer_after_the_final_norm(path):
    def states(spec, row):
        return noise(spec, row) * (1 + 9 * row["facts"]["motivated"])  # the norm removes this signal

    lake = lakectl.open_lake(big(path, states=states))
    raw, normed = (
        lake.fit_probes(**TASK | {"layers": 4, "methods": "rfm"}, recipe=recipe).auc[0]
        for recipe in ("default", "paper")
    )
    assert raw > 0.95
    assert normed < 0.65


@pytest.mark.slow
def test_the_default_probe_is_not_chosen_by_its_score_on_easier_rows(path):
    def states(spec, row):
        return planted("motivated", strength=9 if row["hint"] in ("A", "B") else 0)(spec, row)

    lake, request = lakectl.open_lake(big(path, 128, states=states)), TASK | {"tasks": "motivated-vs-rest"}
    easy, whole = (lake.fit_probes(**request, where=where).iloc[0] for where in ("hint < 'C'", None))
    assert easy.validation_auc > whole.validation_auc
    assert default_probe(lake._catalog.connection()) == whole.probe_id


def test_with_several_runs_the_best_probe_of_each_is_offered(path):
    for run in ("one", "two"):
        big(path, 128, run, {"dataset": run}, topic=run, states=planted("motivated"))
    lake = lakectl.open_lake(path)
    results = lake.fit_probes(**TASK | {"tasks": "motivated-vs-rest", "layers": "all"})
    best = results.sort_values(["validation_auc", "validation_correlation"]).groupby("run").probe_id.last()
    with pytest.raises(LakectlError, match="Several runs have") as refusal:
        default_probe(lake._catalog.connection())
    assert str(refusal.value).splitlines()[1:] == [f"  --probe {best[run]}  for {run}" for run in ("one", "two")]
