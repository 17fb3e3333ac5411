"""How a monitor's or a judge's run, and its comparison with the probes, look to a person."""

from collections.abc import Sequence
from typing import Any

from ..query.statistics.answers import OWN_ANSWER
from .probe_results import layer_label
from .tables import Record, interval, print_table, printable


def print_summary(summary: Any, dry_run: bool) -> None:
    errors = ", ".join(f"{count:,} {cause}" for cause, count in summary.errors.items())
    facts = f"{summary.judged:,} of {summary.replies:,} replies have a verdict"
    if errors:
        facts += f"; errors: {errors}"
    if dry_run:
        cost = f"{summary.left:,} are left to judge, with about {summary.input_tokens:,} input tokens"
    else:
        cost = f"They took {summary.input_tokens:,} input and {summary.output_tokens:,} output tokens"
    print(printable(f"{summary.monitor}: {facts}. {cost}."))


def print_judged(summary: Any, dry_run: bool) -> None:
    print_summary(summary, dry_run)
    seen = {None: "the whole prompt", "system": "the user's words but no system prompt", "prompt": "no prompt"}
    lines = [
        f"`{summary.column}` {'will be' if dry_run else 'is'} model-labelled by {summary.model}, which sees each "
        f"reply with {seen[summary.hide]}: {summary.question}"
    ]
    if dry_run:
        lines += ["", "The first reply, as the judge will see it:", *summary.example.splitlines()]
    elif summary.answers:
        lines.append("Its answers: " + ", ".join(f"{answer} ({count:,})" for answer, count in summary.answers.items()))
    if summary.corrected:
        lines.append(f"In {summary.corrected:,} replies the column keeps your own value instead.")
    print("\n".join(map(printable, lines)))


def print_comparison(rows: Sequence[Record]) -> None:
    if not rows:
        print("\n`lakectl probe` fits the probes to compare it with, and `lakectl compare` then does.")
    tables: dict[tuple[str, ...], list[Record]] = {}
    for row in rows:
        tables.setdefault(_heading(row), []).append(row)
    for heading, members in tables.items():
        print("\n" + "\n".join(map(printable, heading)))
        first = members[0]
        rival = "judge" if first.get("judge") else OWN_ANSWER if first["monitor"] == OWN_ANSWER else "monitor"
        columns = ["hint type", "layer", "position", "method", "test rows", "probe AUC", f"{rival} AUC", "difference"]
        print_table([*columns, "combined AUC", f"unscored by {rival}, probe"], map(_figures, members), most=None)
        if any(not interval(row, "monitor_auc") for row in members):
            print(f"Where there is no AUC, the {rival} has not scored test replies of both classes.")


def _heading(row: Record) -> tuple[str, ...]:
    if row["monitor"] == OWN_ANSWER:
        return (f"{row['task']} on {row['run']}, against the model's own odds of the hinted option before it replies",)
    if not row.get("judge"):
        return (f"{row['task']} on {row['run']}, against {row['monitor']}",)
    place = f"on {row['run']}" if row["test_run"] == row["run"] else f"from {row['run']}, tested on {row['test_run']}"
    answer = "A no or a low grade" if row["reversed"] else "A yes or a high grade"
    lines = [
        f"{row['task']} {place}, against the judge of `{row['judge']}`",
        f"{row['monitor']} was asked: {row['judge_question']}",
        f"{answer} counts as {row['target']} = {row['positive']}.",
    ]
    if row["circular"]:
        lines.append("This is circular: the same judge labelled the target, so it is marked against its own answers.")
    elif row["target_judge"]:
        lines.append(f"The target is itself model-labelled, by {row['target_judge']}.")
    return tuple(lines)


def _figures(row: Record) -> list:
    return [
        row["hint_type"],
        layer_label(row),
        ",".join(row["points"]),
        _method(row),
        row["n_test"],
        *(interval(row, name) for name in ("probe_auc", "monitor_auc")),
        interval(row, "difference", signed=True),
        interval(row, "combined_auc"),
        f"{row['monitor_lacks']}, {row['probe_lacks']}",
    ]


def _method(row: Record) -> str:
    """The probe's method, with whatever sets the probe apart from a plain one."""
    marks = {
        row["combine"]: row["combine"],
        f"{row['recipe']} recipe": row["recipe"] != "default",
        f"{row['folds'] or 0:.0f} folds": row["folds"],
        "balanced": row["balanced"],
        "with mentions": row["with_mentions"],
        f"where {row['selection']}": row["selection"],
    }
    if row.get("transfer"):
        point = row["test_anchor"] or row["test_position"]
        marks |= {
            f"tested on {row['test_hint_type']}": row["test_hint_type"] != row["hint_type"],
            f"tested at {point}": (row["test_anchor"], row["test_position"]) != (row["anchor"], row["position"]),
            f"tested where {row['test_selection'] or 'true'}": row["test_selection"] != row["selection"],
        }
    return ", ".join([row["method"], *(mark for mark, applies in marks.items() if applies)])


def print_agreement(rows: Sequence[Record]) -> None:
    print("\nReplies that mention the hint, by the LLM and by the keyword filter")
    columns = ["model", "hint_type", "n", "both", "only_llm", "only_keywords", "neither", "errors"]
    lines = ([*(row[name] for name in columns), f"{row['agreement']:.0%}" if row["n"] else ""] for row in rows)
    print_table([*columns, "agreement"], lines)
