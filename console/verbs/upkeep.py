"""The verbs that add to a lake's states, check it, mend it, delete from it, and merge another into it."""

import json
import sys
from typing import Any

import click

from ...errors import DamagedLakeError, LakectlError
from ...options.upkeep import CaptureOptions, DeleteOptions, MergeOptions, VerifyOptions
from . import options
from .options import example, opened


@click.command(epilog=example("lakectl capture --layers 1 --positions mean --lake demo.lake"))
@options.of(CaptureOptions)
@options.lake
def capture(lake: str | None, **choices: Any) -> None:
    """Store more layers, positions or sites for the replies of a run.

    It runs the stored tokens through the model again, and generates nothing. With no option, it finishes a
    capture that was stopped.
    """
    print(*opened(lake).capture(**choices), sep="\n")


@click.command(epilog=example("lakectl verify --replay 2 --lake demo.lake"))
@options.of(VerifyOptions)
@options.output_format
@options.lake
def verify(lake: str | None, output_format: str, **choices: Any) -> None:
    """Check that no file of the lake is missing or changed."""
    from ...lake.storage.store import open_store
    from ...verification import describe_set_aside, verify
    from ..tables import print_records, printable
    from ..verification import print_verification

    outcome = verify(open_store(lake), VerifyOptions(**choices))
    if output_format == "json":
        print(json.dumps(outcome, indent=1))
    else:
        print_records(outcome["damage"], output_format, lambda _: print_verification(outcome))
    if output_format == "csv":
        for line in describe_set_aside(outcome["set_aside"]):
            print(printable(line), file=sys.stderr)
    if outcome["damage"]:
        fix = "." if choices["repair"] else ", or run `lakectl verify --repair`."
        raise DamagedLakeError(f"The lake is not whole. Restore the damaged files from a copy{fix}")
    if not outcome["ok"]:
        raise DamagedLakeError("Some stored states are not those that the model gives. Check --model and --device.")


@click.command(epilog=example("lakectl merge demo.lake --lake copy.lake", "lakectl delete demo --yes --lake copy.lake"))
@options.of(DeleteOptions)
@options.lake
def delete(lake: str | None, run_or_probe_id: str, yes: bool) -> None:
    """Delete a run or a probe for good, with all that depends on it.

    It lists that first, and asks. A data set's name stands for its run, if it has only one.
    """
    from ...lake.storage.store import open_store
    from ...lake.upkeep.delete import Deletion, delete

    def confirm(deletion: Deletion) -> None:
        print("This deletes:", *deletion.lines(), sep="\n", flush=True)
        if yes:
            return
        if not sys.stdin.isatty():
            raise LakectlError("Nothing was deleted: there is no terminal to ask at. Add --yes to delete all of that.")
        if not click.confirm("It cannot be undone. Delete?", err=True):
            raise LakectlError("Nothing was deleted.")

    delete(open_store(lake), run_or_probe_id, confirm)
    print("Deleted.")


@click.command(epilog=example("lakectl merge demo.lake --lake all.lake"))
@options.of(MergeOptions)
@options.lake
def merge(lake: str | None, other_lake: str) -> None:
    """Bring in another lake's runs, labels, columns, verdicts and probes.

    The lake is created if need be. The other lake stays as it is.
    """
    from ...lake.storage.store import create_store
    from ...lake.upkeep.merge import merge, open_other

    other = open_other(other_lake)
    print(merge(create_store(lake), other).summary())
