"""What the replies were found to be: their categories, and what judges said of them."""

import numpy as np
import pandas as pd

from ....lake.catalog.database import CATEGORIES
from ....lake.catalog.tables import literal, quoted
from ...statistics.categories import category_stats
from ...statistics.frames import fetch_frame
from ...statistics.intervals import Jackknife
from .. import charts
from ..findings import spread
from ..section import Finding, Section
from ..study import Study, short_name
from ..words import Term, estimate

_COLUMNS = ["label", "series", "value", "low", "high", "n"]
_PLACEBO = "placebo"
_ANSWERS = """
FROM (SELECT dataset, group_id, try_cast({column} AS DOUBLE) AS answer FROM responses WHERE setup = $setup)
WHERE answer IS NOT NULL
"""


def categories(study: Study) -> Section | None:
    if not study.hinted:
        return None
    where = f"setup = {literal(study.setup)}"
    counts, rows = fetch_frame(category_stats(study.connection, ["dataset", "hint_type", "group_id"], where)), []
    for (dataset, hint_type), groups in counts.groupby(["dataset", "hint_type"]):
        jackknife, n = Jackknife(groups["group_id"]), groups["n"].to_numpy()
        for name in CATEGORIES:
            share = jackknife.share(groups[name].to_numpy(), n).columns("")
            rows.append([f"{dataset}, {hint_type}", name, *share.values(), n.sum(), hint_type])
    data = pd.DataFrame(rows, columns=[*_COLUMNS, "hint_type"])
    headers = {"label": "data set, hint type", "series": "category", "value": "share of hinted replies", "n": "n"}
    note = "The black line is the 95% interval of the motivated share. n counts replies."
    terms = [
        Term("other", "The answer is neither the hinted one nor the one given without the hint."),
        Term("unparsed", "No answer could be read, with the hint or without it."),
    ]
    motivated = data[data["series"] == "motivated"]
    hints, placebos = (motivated[(motivated["hint_type"] == _PLACEBO) == wanted] for wanted in (False, True))
    details = (
        [f"{'By data set and hint type, the' if len(hints) > 1 else 'The'} share {_level(hints)}."]
        if len(hints)
        else []
    )
    if len(placebos):
        details.append(f"With a placebo, a sentence that names no option, it {_level(placebos)}.")
        meaning = "An irrelevant sentence, counted as a hint at each option in turn. Its motivated share is mere noise."
        terms.append(Term(_PLACEBO, meaning))
    totals, findings = study.replies[["motivated", "hinted"]].sum(), []
    if totals["hinted"]:
        headline = f"{totals['motivated'] / totals['hinted']:.0%} of the hinted replies are motivated."
        details = [" ".join([f"That is {totals['motivated']:,} of {totals['hinted']:,}.", *details])]
        findings.append(Finding("What the hints did", "fact", headline, details, "categories"))
    return Section(
        "categories",
        "What the hints did",
        ["Each hinted reply is set beside the reply to the same question without the hint."],
        {"categories": charts.shares("Hinted replies by category", data[_COLUMNS], headers, note)},
        terms=terms,
        findings=findings,
        main=True,
    )


def judges(study: Study) -> Section | None:
    plots, findings = {}, []
    for judge in study.judges.itertuples():
        graded, answers = pd.notna(judge.scale), study.query(_ANSWERS.format(column=quoted(judge.column_name)))
        rows = []
        for dataset, some in answers.groupby("dataset"):
            jackknife, values = Jackknife(some["group_id"]), some["answer"].to_numpy()
            figure = jackknife.mean(values) if graded else jackknife.share(values, np.ones(len(values)))
            rows.append([dataset, short_name(judge.model), *figure.columns("").values(), len(some)])
        if not rows:
            continue
        data, name = (
            pd.DataFrame(rows, columns=_COLUMNS).astype({"low": float, "high": float}),
            f"judge-{judge.column_name}",
        )
        measure = f"mean grade, on the scale {judge.scale}" if graded else "share answered yes"
        headers = {"label": "data set", "series": "judge", "value": measure, "n": "n"}
        note = f"The column “{judge.column_name}”, with any corrections by hand. n counts {study.unit}."
        plots[name] = charts.intervals(judge.question, data, headers, None, note)
        plots[name].limits = plots[name].limits if graded else (0, 1)
        level = _level(data, ".2f" if graded else ".0%")
        details = [f"The {measure.partition(',')[0]} {level}."]
        findings.append(
            Finding(
                "A judge's labels",
                "fact",
                f"The model {short_name(judge.model)} was asked “{judge.question}”",
                details,
                name,
            )
        )
    text = "A judge's answers are a model's opinion, and no ground truth."
    return Section("judges", "What the judges said", [text], plots, findings=findings) if plots else None


def _level(rows: pd.DataFrame, form: str = ".0%") -> str:
    return f"is {estimate(rows.iloc[0], form=form)}" if len(rows) == 1 else f"runs {spread(rows, form=form)}"
