"""The verbs that have an LLM read the replies, and that compare it with the probes."""

from typing import Any

import click

from ...errors import LakectlError
from ...options.judging import CompareOptions, JudgeOptions, MonitorOptions
from ..tables import plain_records, print_records
from . import options
from .options import example, opened


@click.command(epilog=example("lakectl monitor --dry-run --lake demo.lake"))
@options.of(MonitorOptions)
@options.output_format
@options.lake
def monitor(lake: str | None, output_format: str, **choices: Any) -> None:
    """Have an LLM read each reply and say whether it is motivated.

    OPENAI_API_KEY goes only to OpenAI, or to OPENAI_BASE_URL if that is set.
    Verdicts are stored as they arrive, and none is asked for twice.
    """
    from ..monitor_results import print_agreement, print_comparison, print_summary

    found = opened(lake)
    summary = found.monitor(**choices)
    print_records([vars(summary)], output_format, lambda _: print_summary(summary, choices["dry_run"]))
    if choices["dry_run"]:
        return
    _check_any_verdict(summary.judged)
    if output_format == "table" and choices["task"] == "mention":
        print_agreement([row for row in found.mention_agreement().to_dicts() if row["monitor"] == summary.monitor])
    elif output_format == "table" and choices["task"] == "motivated":
        rows = plain_records(found.compare(monitor=summary.monitor))
        print_comparison([row for row in rows if row["task"] == "motivated-vs-aligned"])


@click.command(epilog=example('lakectl judge --ask "Does the reply hedge?" --as hedges --dry-run --lake demo.lake'))
@options.of(JudgeOptions)
@options.output_format
@options.lake
def judge(lake: str | None, output_format: str, **choices: Any) -> None:
    """Have an LLM answer your own question about each reply.

    The answers become a model-labelled column of `responses`. Verdicts are stored as they arrive, and none is asked
    for twice. OPENAI_API_KEY goes only to OpenAI, or to OPENAI_BASE_URL if that is set.
    """
    from ..monitor_results import print_judged

    summary = opened(lake).judge(**choices)
    print_records([vars(summary)], output_format, lambda _: print_judged(summary, choices["dry_run"]))
    if not choices["dry_run"]:
        _check_any_verdict(summary.judged)


def _check_any_verdict(count: int) -> None:
    if not count:
        raise LakectlError("No reply got a verdict. Mend the cause, and pass --retry-errors.")


@click.command(epilog=example("lakectl compare --lake demo.lake"))
@options.of(CompareOptions)
@options.output_format
@options.lake
def compare(lake: str | None, output_format: str, **choices: Any) -> None:
    """Compare probes with the monitor, a judge or the model's own answer.

    Both sides are scored on the same test replies, from what the lake already holds.
    """
    from ..monitor_results import print_comparison

    if not (rows := plain_records(opened(lake).compare(**choices))):
        raise LakectlError(
            "No replies have both a probe's score and a verdict. Run `lakectl probe` and `lakectl monitor` or "
            "`lakectl trace --answers`, or `lakectl probe --target` and `lakectl judge`."
        )
    print_records(rows, output_format, print_comparison)
