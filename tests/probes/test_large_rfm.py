"""What makes RFM quick on many rows, at a small size: conjugate gradients, fits side by side, and Triton's passes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from plain_rfm import plain_rfm
from scipy.spatial.distance import cdist

from lakectl.probes.estimators import RFMClassifier, RFMClassifierCV, blocks, iterative, passes, workspace
from lakectl.probes.estimators.duplicates import distinct_rows

INTERPRETER = Path(__file__).parents[1] / "ingest/engine/interpreter"


@pytest.fixture
def factorised(monkeypatch):
    """Makes 100 rows a large input. Lists the systems that were factorised all the same."""
    calls, solve_ridge = [], workspace.solve_ridge
    monkeypatch.setattr(workspace, "ITERATIVE_ROWS", 100)
    monkeypatch.setattr(iterative, "LANDMARKS", 32)
    monkeypatch.setattr(blocks, "ONEDNN_VALUES", 100**2)
    monkeypatch.setattr(blocks, "CACHED_VALUES", 100**2)
    monkeypatch.setattr(workspace, "solve_ridge", lambda *given: calls.append(1) or solve_ridge(*given))
    return calls


def simulate(rows, n_classes=2, noise=0.5):
    """Training states and labels, then 100 others. Some training states are repeated, with labels of their own."""
    random = np.random.default_rng(0)
    X = random.normal(size=(rows + 100, 8))
    X[20:30] = X[:10]
    latent = X[:, 0] + X[:, 1] * X[:, 2] + noise * random.normal(size=len(X))
    y = np.digitize(latent, np.linspace(-1.5, 1.5, n_classes + 1)[1:-1])
    return X[:rows], y[:rows], X[rows:], y[rows:]


@pytest.mark.parametrize("setting", [(10, 1e-3, 0, False), (1, 5e-4, 3, True), (100, 1e-2, 10, False)])
@pytest.mark.parametrize("steps", [iterative.MAX_STEPS, 1], ids=["solved", "given-up"])
def test_conjugate_gradients_match_the_plain_rfm_or_give_way(factorised, monkeypatch, setting, steps):
    monkeypatch.setattr(iterative, "MAX_STEPS", steps)
    X, y, X_new, _ = simulate(300)
    *_, expected = plain_rfm(X, y, X_new, *setting)
    assert_allclose(RFMClassifier(*setting, "cpu").fit(X, y).decision_function(X_new), expected - 0.5, atol=5e-3)
    assert bool(factorised) == (steps == 1)


def test_large_products_ignore_the_callers_precision_and_a_score_ignores_its_batch(factorised):
    X, y, X_new, _ = simulate(300)
    expected = RFMClassifier(iterations=1, device="cpu").fit(X, y).decision_function(X_new)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            probe = RFMClassifier(iterations=1, device="cpu").fit(X, y)
            assert_array_equal(probe.decision_function(np.tile(X_new, (3, 1))), np.tile(expected, 3))
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_bad_system_spoils_no_other(factorised):
    X, y, _, _ = simulate(200)
    kernel = np.exp(-cdist(X, X) / 3)
    kernels = torch.tensor(np.stack([kernel * np.nan, kernel, -kernel]), dtype=torch.float32)
    targets = torch.tensor(np.stack([y, 0 * y]), dtype=torch.float32).expand(3, 2, 200)
    spoilt, found, indefinite = iterative.solve_together(
        kernels, torch.full((3, 1, 200), 0.1), targets, None, passes.Passes()
    )
    assert (spoilt, indefinite) == (None, None)
    assert_allclose(found @ kernels[1], [kernel @ np.linalg.solve(kernel + 0.1 * np.eye(200), y), 0 * y], atol=5e-3)


@pytest.mark.parametrize(
    ("recipe", "n_classes", "scale", "slots"), [("paper", 2, 20, 18), ("default", 3, 1, 7), ("default", 3, 1, 2)]
)
def test_fits_side_by_side_give_what_one_after_another_gives(monkeypatch, recipe, n_classes, scale, slots):
    X, y, X_val, y_val = simulate(80, n_classes)
    alone = RFMClassifierCV(recipe, "cpu").fit(scale * X, y, scale * X_val, y_val)
    monkeypatch.setattr(workspace, "count_slots", lambda *_: slots)
    together = RFMClassifierCV(recipe, "cpu").fit(scale * X, y, scale * X_val, y_val)
    assert (together.best_params_, together.failures_) == (alone.best_params_, alone.failures_)
    assert bool(alone.failures_) == (recipe == "paper")
    assert_allclose(together.decision_function(scale * X_val), alone.decision_function(scale * X_val), atol=5e-3)


def test_a_perfect_score_goes_to_the_earliest_setting_though_a_later_one_reaches_it_sooner(monkeypatch):
    X = np.random.default_rng(0).normal(size=(400, 8))
    X = X[np.abs(X[:, 0] * X[:, 1]) > 0.5]
    X, y, X_val, y_val = X[:50], X[:50, 0] * X[:50, 1] > 0, X[50:80], X[50:80, 0] * X[50:80, 1] > 0
    alone = RFMClassifierCV("paper", "cpu").fit(X, y, X_val, y_val)
    sooner = RFMClassifier(10, 5e-4, alone.best_params_["iterations"] - 1, True, "cpu").fit(X, y)
    assert alone.score(X_val, y_val) == sooner.score(X_val, y_val) == 1
    monkeypatch.setattr(workspace, "count_slots", lambda *_: 18)
    assert RFMClassifierCV("paper", "cpu").fit(X, y, X_val, y_val).best_params_ == alone.best_params_


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.integers(0, 2**16), st.integers(0, 30), st.integers(1, 70), st.sampled_from("CF"))
def test_rows_that_differ_in_any_feature_are_distinct(seed, rows, features, order):
    states = np.array(np.random.default_rng(seed).random((rows, features)) < 1 / features, np.float32, order=order)
    first, place, counts = distinct_rows(states)
    assert first[place].tolist() == [states.tolist().index(state) for state in states.tolist()]
    assert_array_equal(counts, [states.tolist().count(state) for state in states[first].tolist()])


@settings(derandomize=True, database=None, deadline=None, max_examples=12)
@given(st.sampled_from([9, 48, 131, 530]), st.sampled_from([3, 20, 64, 70]))
def test_the_numba_passes_match_the_plain_ones(m, width):
    passes.check_passes(passes.passes_for(torch.device("cpu")), "cpu", m, extra=4, width=width)


@pytest.mark.slow
def test_the_interpreted_triton_passes_match_the_plain_ones():
    pytest.importorskip("triton")
    code = (
        "from lakectl.probes.estimators import cuda, passes; "
        "passes.check_passes(cuda.TritonPasses(), 'cpu', m=140, extra=4)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(INTERPRETER), *sys.path])}
    child = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr


@pytest.mark.parametrize("wrong", ["distances", "products"])
def test_passes_that_fail_their_check_give_way_to_the_plain_ones(monkeypatch, caplog, wrong):
    pytest.importorskip("triton")
    from lakectl.probes.estimators import cuda

    plain, check = getattr(passes.Passes, wrong), passes.check_passes
    monkeypatch.setattr(cuda, "TritonPasses", type("Off", (passes.Passes,), {wrong: lambda *a: plain(*a).mul_(1.01)}))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(passes, "check_passes", lambda own, _: check(own, "cpu"))
    assert type(passes.passes_for.__wrapped__(torch.device("cuda"))) is passes.Passes
    assert "its results differ" in caplog.text
