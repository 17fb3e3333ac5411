"""The verbs that change a lake's labels, or add the user's own."""

import logging
from typing import Any

import click

from ...options.upkeep import RelabelOptions
from ..tables import print_records
from . import options
from .options import example, opened

logger = logging.getLogger(__name__)


@click.command(epilog=example("lakectl relabel --dry-run --lake demo.lake"))
@options.of(RelabelOptions)
@options.output_format
@options.lake
def relabel(lake: str | None, output_format: str, **choices: Any) -> None:
    """Correct the answers that were read from the replies.

    With no option, it parses the stored replies again. The run's model is not loaded. The earlier answers stay in
    the view `answer_history`. The run's probes become stale, so run `lakectl probe` again.
    """
    changes = opened(lake).relabel(**choices)
    if changes or output_format != "table":
        print_records(changes, output_format)
    done = "would change" if choices["dry_run"] else "changed"
    logger.info("%s answers %s.", f"{len(changes):,}", done)


@click.command(
    epilog=example(
        'lakectl sql "SELECT response_id, n_tokens > 20 AS long FROM responses" --format csv'
        " --lake demo.lake > labels.csv",
        "lakectl annotate labels.csv --lake demo.lake",
    )
)
@click.argument("file", type=options.PATH)
@options.output_format
@options.lake
def annotate(file: str, output_format: str, lake: str | None) -> None:
    """Add your own labels to replies or questions.

    FILE is a table with a response_id or question_id column. Its other columns then work in --where, in
    `stats --by` and in `probe --target`.
    """
    columns = [{"column": name, "type": kind} for name, kind in opened(lake).annotate(file).items()]
    print_records(columns, output_format)
