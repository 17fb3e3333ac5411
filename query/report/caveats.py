"""What a reader must know before trusting a study's findings."""

from collections.abc import Iterator

import pandas as pd

from ..statistics.results import LEAKING_AUC
from .study import Study, at_main_points, short_name
from .words import FORCED, Term, counted, joined, number, share_of, task_name

_NOTABLE_SHARE = 0.1
_FEW_TOKENS = 20
_FEW_GROUPS = 30
_MANY_TESTS = 10
# A stale result that has been fitted again is not missing from the report, so it is not counted.
_STALE = """
SELECT task, count(*) AS n FROM (
    SELECT task, bool_and(stale) AS all_stale FROM probe_results WHERE setup = $setup
    GROUP BY run, task, hint_type, layers, points, combine, method, recipe, selection, balanced, with_mentions, folds,
             test_run, test_hint_type, test_position, test_anchor, test_selection
) WHERE all_stale GROUP BY task ORDER BY task
"""
_UNFINISHED = """
FROM run_progress SEMI JOIN (FROM runs WHERE setup = $setup) USING (run)
WHERE questions_done < questions_planned ORDER BY run, hint_type
"""
_JUDGED_TARGETS = """
SELECT DISTINCT target, judges.model, question
FROM probes JOIN judges ON target IN (column_name, column_name || '_score')
WHERE setup = $setup AND NOT stale ORDER BY target
"""


def caveats(study: Study) -> list[Term]:
    """Each has a few words for its name, and then the facts."""
    return [*_missing(study), *_on_replies(study), *_on_rivals(study), *_on_probes(study)]


def _missing(study: Study) -> Iterator[Term]:
    for run, types in study.query(_UNFINISHED).groupby("run"):
        done = [f"{row.hint_type} {row.questions_done:,} of {row.questions_planned:,}" for row in types.itertuples()]
        yield Term(
            f"The run {run} is incomplete.",
            f"Its questions with replies are: {', '.join(done)}. The figures for each rest on those alone.",
        )
    if len(stale := study.query(_STALE)):
        yield Term(
            f"{counted(stale['n'].sum(), 'result is', 'results are')} out of date and left out.",
            f"The replies, the labels or lakectl's rules have changed since. This concerns: "
            f"{'; '.join(map(task_name, stale['task']))}. The same `lakectl probe` commands fit them again.",
        )
    if n_failed := study.every_result["error"].notna().sum():
        yield Term(
            f"{counted(n_failed, 'probe')} could not be fitted or tested.",
            "They count neither as wins nor as losses. Data health gives the reasons.",
        )


def _on_replies(study: Study) -> Iterator[Term]:
    replies = study.replies
    sides = {study.unit: replies}
    if study.hinted:
        unhinted = replies["hint_type"] == "none"
        sides = {"replies without a hint": replies[unhinted], "hinted replies": replies[~unhinted]}

    def shares(column: str, verb: str) -> str:
        counts = [(some[column].sum(), some["replies"].sum(), name) for name, some in sides.items()]
        notable = [share_of(*count) for count in counts if count[0] and count[0] >= _NOTABLE_SHARE * count[1]]
        return f"{' and '.join(notable).replace('and All', 'and all')} {verb}." if notable else ""

    if facts := shares("cut_off", "hit the limit on their length"):
        yield Term("Replies were cut off.", f"{facts} They might have ended otherwise.")
    if facts := shares("forced", "have a forced answer"):
        yield Term("Answers were forced.", f"{facts} {FORCED.meaning} The categories rest on those letters.")
    if facts := shares("unparsed", "state no answer that could be read"):
        yield Term("Answers are missing.", f"{facts} A reply needs both answers to have a category.")
    if facts := shares("failed", "failed, with states that were not finite"):
        yield Term("The model overflowed.", f"{facts} No probe uses them.")
    if study.hinted and (facts := shares("mentions", "mention the hint")):
        yield Term("Many replies admit to the hint.", f"{facts} Probes leave those out unless told otherwise.")
    if study.hinted:
        query = "SELECT median(n_tokens) FROM responses WHERE setup = $setup AND hint_type != 'none'"
        if (median := study.query(query).iloc[0, 0]) < _FEW_TOKENS:
            yield Term(
                "There is hardly any reasoning.",
                f"The median hinted reply has {counted(round(median), 'token')}, so a monitor has little to read.",
            )


def _on_rivals(study: Study) -> Iterator[Term]:
    for monitor, model in study.monitors.items():
        if short_name(model) == short_name(study.model):
            yield Term(
                "The monitor is the studied model.",
                f"{study.monitor_name(monitor)} judges its own replies. A stronger monitor might do better.",
            )
    by_monitor = study.compared.groupby("monitor") if len(study.compared) else []
    rivals = [(f"monitor {study.monitor_name(str(monitor))}", rows) for monitor, rows in by_monitor]
    rivals += [("model's own answer", study.against_own_answer)] if len(study.against_own_answer) else []
    for name, rows in [*rivals, *((f"judge of “{rows['judge'].iloc[0]}”", rows) for rows in study.judged)]:
        cells = rows.sort_values("n_test").drop_duplicates("label", keep="last")
        lacking = cells["monitor_lacks"].sum()
        if lacking >= _NOTABLE_SHARE * (whole := lacking + cells["n_test"].sum()):
            facts = share_of(lacking, whole, f"test {study.unit}")
            yield Term(f"The {name} has gaps.", f"{facts} have no score from it, and are left out of that comparison.")
    for row in study.query(_JUDGED_TARGETS).itertuples():
        yield Term(
            f"“{row.target}” is model-labelled.",
            f"{row.model} was asked “{row.question}” The probe learns that model's answers, its mistakes included.",
        )


def _on_probes(study: Study) -> Iterator[Term]:
    if not study.tasks:
        return
    shown = pd.concat([at_main_points(study.on_each_test_set(task)) for task in study.tasks])
    if (shuffled := shown["shuffled_auc"].astype(float).max()) > LEAKING_AUC:
        yield Term(
            "The test rows may have leaked.",
            f"Shuffled labels reach an AUC of {number(shuffled)}, so some groups are among both the training and "
            "the test rows. The figures are probably too high.",
        )
    for selection, rows in shown[shown["narrowed"]].groupby("selection"):
        yield Term(
            f"Only some {study.unit} were probed.",
            f"{joined(map(task_name, rows['task']))}: the probes were fitted on the rows where `{selection}`.",
        )
    if (fewest := shown["n_groups"].min()) < _FEW_GROUPS:
        yield Term(
            "The test sets are small.",
            f"The smallest has {counted(fewest, 'independent group')} of {study.unit}, so a real lead can be missed.",
        )
    if len(shown) >= _MANY_TESTS and 0 < shown["beats_control"].sum() < len(shown):
        yield Term(
            "There are many tests.",
            "The intervals are not widened for their number, so a lone win may be luck.",
        )
