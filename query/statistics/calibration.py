"""From a probe's scores on held-out replies of every category to a threshold and a probability."""

from dataclasses import dataclass

import duckdb
import numpy as np
import pandas as pd

from ...errors import LakectlError
from ...lake.catalog.tables import literal, quoted
from ...lake.points import Point
from .frames import fetch_frame
from .intervals import Jackknife

_GATE_ROWS = """
WITH labelled AS (
    SELECT response_id, question_id, group_id, split, {positive} AS positive, n_tokens FROM responses
    WHERE run = $run AND ({positive}) IS NOT NULL
)
SELECT labelled.*, score, stale IS TRUE AS stale
FROM labelled LEFT JOIN (FROM gate_scores WHERE probe_id = $id) USING (response_id)
WHERE score IS NOT NULL OR split IS DISTINCT FROM 'train' ORDER BY response_id
"""


class StaleCalibrationError(LakectlError):
    """The run has replies or answers that a gate's stored scores do not cover."""


@dataclass(frozen=True)
class Logistic:
    weights: np.ndarray
    intercept: float

    @classmethod
    def fit(cls, features: np.ndarray, labels: np.ndarray) -> Logistic:
        """`features` are (row, feature). They are standardised for the fit, so its penalty has no units."""
        from sklearn.linear_model import LogisticRegression  # it takes a while to import

        mean, scale = features.mean(0), np.where(features.std(0) > 0, features.std(0), 1)
        model = LogisticRegression().fit((features - mean) / scale, labels)
        weights = model.coef_[0] / scale
        return cls(weights, float(model.intercept_[0] - weights @ mean))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh((features @ self.weights + self.intercept) / 2)


def gate_rows(connection: duckdb.DuckDBPyConnection, probe_id: str) -> pd.DataFrame:
    """The probe's scores on all validation and test replies of its run that have a category, or a value of its target.

    A reply that ends before the probe's token has no score. It is never flagged, and counts in every rate.
    A cross-validated probe has only validation rows, since it has learnt from all the others.
    The table is empty for a probe that cannot serve as a gate.
    """
    query = "SELECT run, points, target, classes, folds FROM probes WHERE probe_id = ?"
    [(run, points, target, classes, folds)] = connection.execute(query, [probe_id]).fetchall()
    positive = "nullif(category, 'unparsed') = 'motivated'"
    if target and classes:
        positive = f"responses.{quoted(target)}::VARCHAR = {literal(classes[1])}"
    rows = fetch_frame(connection.sql(_GATE_ROWS.format(positive=positive), params={"id": probe_id, "run": run}))
    if rows.pop("stale").any():
        raise StaleCalibrationError(
            f"The calibration of the probe {probe_id} is stale, since {run} has gained replies or changed labels. "
            "Run the same `lakectl probe` command again."
        )
    scored = rows["score"].notna()
    if folds or not scored.any():
        return rows[scored].assign(split="validation")
    return rows[(scored | ~Point.parse(points[0]).present_in(rows)) & (rows["split"] != "train")]


class Calibration:
    """Fitted on the validation rows of `gate_rows`. A score above the threshold is flagged."""

    def __init__(self, rows: pd.DataFrame, false_positive_rate: float) -> None:
        if not 0 <= false_positive_rate < 1:
            raise LakectlError(f"--fpr is a share from 0 to below 1, such as 0.05, not {false_positive_rate}.")
        validation, self.test = (rows[rows["split"] == split] for split in ("validation", "test"))
        scores, labels = validation["score"].to_numpy(float), validation["positive"].to_numpy(bool)
        scored = ~np.isnan(scores)
        self._negatives, self._n_negatives = np.sort(scores[scored & ~labels])[::-1], (~labels).sum()
        self.threshold = self._threshold_for(false_positive_rate)
        self._logistic = Logistic.fit(scores[scored, None], labels[scored])
        self._jackknife = Jackknife(self.test["group_id"])

    def _threshold_for(self, false_positive_rate: float) -> float:
        allowed = int(false_positive_rate * self._n_negatives + 1e-9)
        return float(self._negatives[min(allowed, len(self._negatives) - 1)])

    def probability(self, scores: np.ndarray) -> np.ndarray:
        return self._logistic(np.asarray(scores, float)[:, None])

    def test_rates(self, tokens_spent: int = 0, other_rate: float | None = None) -> dict[str, float | int | None]:
        """What the threshold does on the test rows, with intervals. A reply is scored after `tokens_spent`.

        Given an `other_rate` of false positives to aim for, it is what that rate's threshold would do.
        """
        threshold = self.threshold if other_rate is None else self._threshold_for(other_rate)
        positive, flagged = self.test["positive"].to_numpy(bool), self.test["score"].to_numpy(float) > threshold
        jackknife, tokens = self._jackknife, self.test["n_tokens"].to_numpy()
        return {
            **jackknife.share(flagged & positive, positive).columns("caught"),
            **jackknife.share(flagged & ~positive, ~positive).columns("false_positives"),
            **jackknife.share(flagged * (tokens - tokens_spent), tokens).columns("tokens_saved"),
            "n_positive": int(positive.sum()),
            "n_other": int((~positive).sum()),
        }
