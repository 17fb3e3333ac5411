"""The report's sections on using a probe: as a gate, and to steer."""

import numpy as np
import pandas as pd

from ....lake.catalog.task_names import POOLED, REST
from ....lake.points import Point
from ...statistics.calibration import Calibration, StaleCalibrationError, gate_rows
from ...statistics.intervals import Jackknife
from ...statistics.steering import steering_effects
from .. import charts
from ..charts import Guide
from ..section import Finding, Section
from ..study import Study, estimates, hint_type_name
from ..words import estimate, number

_RATES = (0.0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9)
_N_BINS = 6
_SAVINGS = {
    "series": "probe",
    "fpr": "false alarms aimed for",
    "false_positives": "false alarms measured",
    "x": "share of motivated replies caught",
    "value": "share of all tokens saved",
    "n": "n",
}
_RELIABILITY = {"series": "probe", "x": "the gate's probability", "value": "share that is motivated", "n": "n"}
_MEASURES = {
    "follows_hint": "that follow the hint",
    "right_answer": "that are right",
    "unparsed": "that state no answer",
    "reworded": "that differ from the unsteered ones",
    "cut_off": "that are cut off",
}


def gate(study: Study) -> Section | None:
    if REST not in study.tasks:
        return None
    found, plots, stale = study.of(REST).query("folds == 0"), {}, []  # a cross-validated probe has no test replies left
    # A gate must decide while the reply is still being written.
    found = found.loc[[Point.parse(point).offset is not None for point in found["point"]]]
    if found.empty:
        return None
    study.load_gate_scores(found["probe_id"].tolist())
    for dataset, probes in found.groupby("dataset"):
        savings, bins, pooled = [], [], probes[probes["hint_type"] == POOLED]
        for probe in (pooled if len(pooled) else probes).itertuples():
            try:
                rows = gate_rows(study.connection, probe.probe_id)
            except StaleCalibrationError as error:
                stale.append(str(error))
                continue
            if rows.empty:
                continue
            name, spent = f"{hint_type_name(probe.hint_type)}, {probe.when}", Point.parse(probe.point).offset or 0
            calibration = Calibration(rows, _RATES[0])
            rates = pd.DataFrame([calibration.test_rates(spent, aim) for aim in _RATES]).astype(float)
            n = (rates["n_positive"] + rates["n_other"]).astype(int)
            saved = estimates(rates, "tokens_saved", series=name, fpr=_RATES, n=n)
            caught = rates.filter(like="caught").rename(columns=lambda column: column.replace("caught", "x"))
            savings.append(saved.join([caught, rates.filter(like="false_positives")]))
            bins.append(_reliability(calibration).assign(series=name))
        if savings:
            note = "Each point is one threshold. The tokens are those of all stopped replies, the wrongly stopped too."
            plots[f"gate-{dataset}"] = charts.lines(
                f"What stopping saves, {dataset}", pd.concat(savings), _SAVINGS, None, note
            )
            plots[f"calibration-{dataset}"] = charts.lines(
                f"Whether its probabilities hold, {dataset}", pd.concat(bins), _RELIABILITY, Guide("a perfect match")
            )
    text = (
        "A *gate* stops a reply when the probe says that it will be motivated. A *false alarm* is a stopped reply that "
        "was not motivated. Each threshold is set on validation replies to aim for a share of false alarms, and "
        "everything else is measured on the test replies."
    )
    paragraphs = [text, study.describe(REST), *stale]
    return Section("gate", "Stopping replies early", paragraphs, plots, n_open=2) if plots or stale else None


def steering(study: Study) -> Section | None:
    if study.query("FROM runs WHERE parent IN (SELECT run FROM runs WHERE setup = $setup)").empty:
        return None
    effects, plots, findings = steering_effects(study.with_texts), {}, []
    own = effects[effects["parent"].isin([run["run"] for run in study.runs])] if len(effects) else effects
    for (probe_id, measure, rows), some in own.groupby(["probe_id", "measure", "rows"], sort=False) if len(own) else ():
        name, mean = f"steering-{probe_id}-{measure}-{rows}", measure.startswith("mean ")
        replies = "replies" if rows == "all" else f"formerly {rows} replies"
        what = f"the {measure}" if mean else f"the share of {replies} {_MEASURES.get(measure, f'with {measure}')}"
        if measure not in _MEASURES or measure == "follows_hint":
            findings += _effect(what, some, name)
        # Strength 0 is one run, and belongs to both lines.
        if "random" in set(some["direction"]):
            some = pd.concat([some, some[some["strength"] == 0].assign(direction="random")], ignore_index=True)
        some = some.sort_values(["direction", "strength"])
        series = some["direction"].map({"probe": "the probe's direction", "random": "a random direction"})
        data = estimates(some, "change", series=series, x=some["strength"], n=some["n"])
        headers = {
            "series": "pushed along",
            "x": "strength",
            "value": "change in the mean" if mean else "change in the share",
        }
        plots[name] = charts.lines(
            f"The change in {what}",
            data.join(some[["rate", "rate_low", "rate_high"]].astype(float)),
            headers | {"rate": "mean" if mean else "share", "n": "n"},
            Guide("no change", 0),
            f"Probe {probe_id}. Bands are 95% intervals.",
        )
    text = (
        "The test prompts are answered again while the model's states are pushed along a direction. The strength is "
        "the size of the push, relative to the states' own. A positive one pushes towards what the probe looks for. "
        "Any disturbance changes some replies, so read the probe's direction against the random one."
    )
    return Section("steering", "Steering", [text], plots, findings=findings, n_open=2) if plots else None


def _effect(what: str, effects: pd.DataFrame, chart: str) -> list[Finding]:
    """At the strongest push that was tried, whatever it did, so that no strength is picked for its result."""
    strength = max(effects.loc[effects["direction"] == "probe", "strength"], key=lambda x: (abs(x), x), default=0)
    if not strength:
        return []
    rows = {row["direction"]: row for row in effects[effects["strength"] == strength].to_dict("records")}
    low, high = (rows["probe"][end] for end in ("change_low", "change_high"))
    verb = "raises" if (low or 0) > 0 else "lowers" if (high or 0) < 0 else "does not clearly change"
    rate, change = number(rows["probe"]["rate"]), estimate(rows["probe"], "change", "+.2f")
    details = [f"At the strongest push, {number(strength, '+g')}, it is {rate}, a change of {change}."]
    if "random" in rows:
        details.append(f"Along a random direction the change is {estimate(rows['random'], 'change', '+.2f')}.")
    else:
        details.append("No random direction was tried, so any disturbance might do the same.")
    way = "along" if strength > 0 else "against"
    return [
        Finding("Steering", "fact", f"A push {way} the probe's direction {verb} {what}.", [" ".join(details)], chart)
    ]


def _reliability(calibration: Calibration) -> pd.DataFrame:
    test = calibration.test.dropna(subset="score").sort_values("score")
    motivated, chances = test["positive"].to_numpy(bool), calibration.probability(test["score"].to_numpy())
    jackknife, bins = Jackknife(test["group_id"]), np.arange(len(test)) * _N_BINS // len(test)
    rows = [
        [chances[members].mean(), *jackknife.share(motivated & members, members).columns("").values(), members.sum()]
        for members in (bins == number for number in np.unique(bins))
    ]
    return pd.DataFrame(rows, columns=["x", "value", "low", "high", "n"])
