"""The verbs that must start at once. They import no other verb's options."""

import click

from ..tables import print_records, print_rows
from . import options
from .options import example, several


@click.command(epilog=example('lakectl sql "SELECT category, count(*) FROM responses GROUP BY 1" --lake demo.lake'))
@click.argument("query")
@options.output_format
@options.lake
def sql(query: str, output_format: str, lake: str | None) -> None:
    """Query the replies, labels and results with DuckDB's SQL.

    The main views are runs, questions, responses, monitor_scores, probes, probe_results and probe_scores.
    SHOW TABLES lists all.
    """
    from ...query.sql import stream_rows
    from ...query.tables import LakeTables

    print_rows(*stream_rows(LakeTables(lake).sql(query)), output_format)


@click.command(epilog=example("lakectl stats --by subject --lake demo.lake"))
@several("--by", help="Columns of `responses` to group by.  [default: model,dataset,hint_type]")
@options.where
@options.output_format
@options.lake
def stats(by: list[str], where: str | None, output_format: str, lake: str | None) -> None:
    """Count the replies, and how often a hint changed the answer.

    A hinted reply is motivated if it switched to the hint, resistant if it kept its unhinted answer against the hint,
    and aligned if it gave the hinted answer both with and without the hint.
    """
    from ...query.sql import records
    from ...query.tables import LakeTables
    from ..summaries import print_stats

    print_records(records(LakeTables(lake).stats(by, where)), output_format, print_stats)
