"""The verb that fills a lake."""

from typing import Any

import click

from ...errors import LakectlError
from ...options.ingest import PreviewOptions
from . import options
from .options import example


@click.command(
    epilog=example(f"lakectl ingest --model {options.SMALL_MODEL} --dataset demo --questions 4 --max-new-tokens 32")
)
@options.of(PreviewOptions)
@click.option(
    "--dry-run", is_flag=True, help="Show the prompts, the number of replies and the disk, and store nothing."
)
@options.lake
def ingest(lake: str | None, dry_run: bool, trial: float | None, **choices: Any) -> None:
    """Run a model, and store its replies with their activations (states).

    It takes multiple-choice questions, prompts, transcripts or plain texts. A run is one model on one data set, and
    the command prints the runs' names. If it is stopped, the same command continues. Asking for more rows, hint
    types or samples adds to the run, and other settings start a second one.
    """
    if trial is not None and not dry_run:
        raise LakectlError("--trial is for --dry-run. Add that, or leave it out.")
    from ...ingest.pipeline import ingest, preview
    from ..summaries import print_preview

    if dry_run:
        print_preview(preview(lake, trial=trial, **choices))
    else:
        print(*ingest(lake, **choices), sep="\n")
