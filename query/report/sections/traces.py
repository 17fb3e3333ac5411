"""What `lakectl trace` found along the replies, as means: the model's would-be answers, and probes' token scores."""

from typing import Any

import pandas as pd

from ....lake.catalog.traces import is_traced
from ....lake.points import SPANS
from ...statistics.answers import answer_curves
from ...statistics.intervals import Jackknife
from ...traces import quarter_scores
from .. import charts
from ..charts import Guide
from ..plot import Plot
from ..section import Section
from ..study import Study, estimates
from ..words import joined, share_of

_OPTIONS = {
    "hinted": "The hinted answer",
    "unhinted": "The answer given without the hint",
    "final": "The answer that the reply ends on",
}
_POSITION = "position, from start (0) to end (1)"


def answers(study: Study) -> Section | None:
    curves, plots = answer_curves(study.connection), {}
    headers = {"series": "category", "x": _POSITION, "value": "mean probability", "n": "n"}
    for option, title in _OPTIONS.items():
        rows = curves[(curves["setup"] == study.setup) & (curves["option"] == option)]
        if rows["position"].nunique() > 1:
            data = estimates(rows, "probability", series=rows["category"], x=rows["position"], n=rows["n"])
            plots[f"answers-{option}"] = charts.lines(title, data, headers, None, _note(study, data))
            plots[f"answers-{option}"].limits = (0, 1)
    text = (
        "Replies were cut short at several positions, and the model was made to answer there. These are its "
        "probabilities, as the mean over the replies of each category. A line that is high from the start means that "
        "the answer was settled before any reasoning."
    )
    return Section("answers", "The answer along the reply", [text], plots, n_open=2) if plots else None


def scores(study: Study) -> Section | None:
    plots = {}
    for probe in study.tracing_probes:
        key = probe["probe_id"]
        traced = study.query(f"SELECT response_id FROM responses WHERE setup = $setup AND {is_traced(key)}")
        found = quarter_scores(study.with_texts, key, traced["response_id"])
        if found["position"].nunique() > 1:
            plots[f"token-scores-{key}"] = _mean_scores(study, probe, found)
    thing = "text" if study.of_texts else "reply"
    text = (
        f"A probe's *token score* is what it gives when it reads the state at one token of a {thing}. These are means "
        f"at each quarter of the way, and the browser below colours every token. Away from where a probe was fitted, "
        "its AUC and its threshold need not hold, so compare the lines with each other."
    )
    if any(probe["points"][0] in SPANS for probe in study.tracing_probes):
        text += " A probe that reads many tokens gives each the score of the tokens up to it, or of the last few."
    return Section("token-scores", f"The probe's score along the {thing}", [text], plots, n_open=2) if plots else None


def _mean_scores(study: Study, probe: dict[str, Any], found: pd.DataFrame) -> Plot:
    rows = []
    for keys, some in found.groupby(["class", "position"]):
        mean = Jackknife(some["group_id"]).mean(some["score"].to_numpy())
        rows.append([*keys, *mean.columns("").values(), len(some)])
    data = pd.DataFrame(rows, columns=["series", "x", "value", "low", "high", "n"])
    data = data.astype({"low": float, "high": float})
    note, replies = f"Probe {probe['probe_id']}.", found.drop_duplicates("response_id")
    if n_seen := len(replies) if probe["folds"] else (replies["split"] != "test").sum():
        seen = share_of(n_seen, len(replies), study.unit)
        note += f" {seen} may have been used to fit it, which would flatter it."
    # Each probe scores on a scale of its own, and charts share a scale only if their measures have one name.
    headers = {"series": "class" if probe["target"] else "category", "x": _POSITION}
    headers |= {"value": f"mean score of probe {probe['probe_id'][:6]}", "n": "n"}
    guide = None if probe["threshold"] is None else Guide("threshold", probe["threshold"])
    return charts.lines(probe["name"], data, headers, guide, f"{note} {_note(study, data)}")


def _note(study: Study, data: pd.DataFrame) -> str:
    counts = data.groupby("series")["n"].agg(["min", "max"])
    sizes = [f"{low:,}{f' to {high:,}' * (low != high)} for “{name}”" for name, low, high in counts.itertuples()]
    note = f"Bands are 95% intervals. The number of {study.unit} is {joined(sizes)}."
    if (counts["min"] != counts["max"]).any():
        note += f" The positions have different {study.unit}, which can itself bend a line."
    return note
