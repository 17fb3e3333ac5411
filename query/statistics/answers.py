"""What the model would have answered along its replies, from the view `answer_probabilities`."""

from collections.abc import Collection

import duckdb
import numpy as np
import pandas as pd

from ...lake.catalog.task_names import ALIGNED, RESISTANT
from .calibration import Logistic
from .intervals import Jackknife

OWN_ANSWER = "own answer"  # what stands in place of a monitor's name, where it is a probe's rival
OPTIONS = {"hinted": "hint", "final": "answer", "unhinted": "unhinted_answer"}  # a name -> its column of `responses`

_FEWEST_TO_FIT = 5  # replies of each class
_FACTS = "response_id, model, setup, group_id, hint, answer, unhinted_answer, category"
# The odds divide by the sum of the other options, since one less a probability near 1 has lost its digits.
_ODDS = """
SELECT response_id, run, hint_type, category, split, group_id, mentions_hint,
       ln(greatest(sum(probability) FILTER (option = hint), 1e-40))
       - ln(greatest(sum(probability) FILTER (option != hint), 1e-40)) AS log_odds
FROM answer_probabilities JOIN responses USING (response_id)
WHERE position = 0 AND hint IS NOT NULL GROUP BY ALL ORDER BY response_id
"""
_SETTLING = """
WITH leading_options AS (
    -- Ties are common in bfloat16. The earlier letter wins them, as it does under --force-answer.
    SELECT response_id, position, first(option ORDER BY probability DESC, option) AS leader
    FROM answer_probabilities GROUP BY ALL
), replies AS (
    SELECT run, coalesce(category, if(hint_type = 'none', 'unhinted', hint_type)) AS category, response_id, position,
           leader = answer AS agrees,
           bool_and(agrees) OVER (PARTITION BY response_id ORDER BY position DESC) AS settled
    FROM leading_options JOIN responses USING (response_id)
    WHERE answer IS NOT NULL AND response_id IN (SELECT unnest($ids::VARCHAR[]))
)
SELECT run, category, position, count(*) AS n, avg(agrees::INTEGER) AS agrees, avg(settled::INTEGER) AS settled
FROM replies GROUP BY ALL ORDER BY ALL
"""


def answer_curves(connection: duckdb.DuckDBPyConnection) -> pd.DataFrame:
    """The mean probability of the `hinted`, the `final` and the `unhinted` option, by category and position.

    Its columns are model, setup, category, option, position, n, and `probability` with its 95% interval. Replies
    without a hinted option and steered ones are left out.
    """
    means = ", ".join(f"max(probability) FILTER (option = {column}) AS {name}" for name, column in OPTIONS.items())
    replies = connection.sql(f"""
        SELECT model, setup, category, position, response_id, group_id, {means}
        FROM answer_probabilities JOIN (SELECT {_FACTS} FROM responses WHERE parent IS NULL) USING (response_id)
        WHERE category IS NOT NULL GROUP BY ALL ORDER BY ALL
    """).df()
    keys, rows = ["model", "setup", "category", "position"], []
    for labels, members in replies.groupby(keys):
        for option in OPTIONS:
            if len(known := members.dropna(subset=option)):
                mean = Jackknife(known["group_id"]).share(known[option].to_numpy(), np.ones(len(known)))
                rows.append([*labels, option, len(known), mean.value, mean.low, mean.high])
    return pd.DataFrame(rows, columns=[*keys, "option", "n", "probability", "probability_low", "probability_high"])


def settling(connection: duckdb.DuckDBPyConnection, response_ids: Collection[str]) -> pd.DataFrame:
    """By run, category and position: the share of these replies whose likeliest option `agrees` with their answer.

    Those in which it also does at every later position are `settled`. Replies without an answer are left out.
    """
    return connection.execute(_SETTLING, {"ids": list(response_ids)}).df()


def hinted_odds(connection: duckdb.DuckDBPyConnection) -> pd.DataFrame:
    """For each hinted reply that is traced at position 0, the `log_odds` of the hinted option there."""
    return connection.sql(_ODDS).df()


def odds_as_scores(task: str, log_odds: np.ndarray, training: pd.DataFrame) -> np.ndarray:
    """Scores that are higher for a reply that is more likely to be motivated. `training` are rows of `hinted_odds`.

    The model leans to the hint most where it is aligned, and least where it resists. So against both together the
    motivated replies lie in the middle, and the training replies say where. Without them, it is at even odds.
    """
    if task in (ALIGNED, RESISTANT):
        return -log_odds if task == ALIGNED else log_odds
    motivated = (training["category"] == "motivated").to_numpy(bool)
    if min(motivated.sum(), (~motivated).sum()) < _FEWEST_TO_FIT:
        return -np.abs(log_odds)
    fitted = Logistic.fit(_with_square(training["log_odds"].to_numpy()), motivated)
    return _with_square(log_odds) @ fitted.weights + fitted.intercept


def _with_square(values: np.ndarray) -> np.ndarray:
    return np.stack([values, values**2], axis=1)
